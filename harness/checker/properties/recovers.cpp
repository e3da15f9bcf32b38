#include <fmt/format.h>

#include <algorithm>

#include "harness/checker/property.h"

namespace misstep::checker {
namespace {

/// A standing memory limit that refuses nothing, and a pause, leave nothing to recover from.
bool disturbs(const history::FaultFired& fault) {
  return fault.kind != FaultKind::memory_limit && fault.kind != FaultKind::rank_stall;
}

bool is_disturbed(const RankWindow& rank) { return rank.out_of_memory() || std::ranges::any_of(rank.faults, disturbs); }

bool is_clean(const RankWindow& rank) {
  const auto is_bad = [](const BatchRecord& batch) { return batch.bad_loss() || batch.bad_gradient(); };
  return !is_disturbed(rank) && std::ranges::none_of(rank.batches, is_bad);
}

class Recovers : public Check {
 public:
  using Check::Check;

  void on_window(const Evidence& evidence) override {
    const Window& window = evidence.window;
    const bool clean = std::ranges::all_of(window.ranks, is_clean);
    if (window.resumed) last_fault_ = window.index;
    if (last_fault_ && clean && window.complete() && !window.poisoned_after()) {
      for (const RankWindow& rank : window.ranks) check_applied(evidence, rank);
    }
    for (const RankWindow& rank : window.ranks) {
      const Ruling& ruling = evidence.ruling(rank);
      if (ruling.judged) backing_off_ = ruling.backs_off;
      if (is_disturbed(rank)) last_fault_ = window.index;
      if (rank.ending && rank.rank == run_.end.rank) end_ = window.at(rank);
      for (const history::FaultFired& fault : rank.faults) killed_ = killed_ || fault.kind == FaultKind::rank_kill;
    }
    poisoned_ = window.poisoned_after();
  }

  void on_end() override {
    if (backing_off_) exercised(false);
    if (last_fault_ && run_.end.outcome == Outcome::crashed && !killed_ && !poisoned_) {
      violated("crash", end_,
               fmt::format("the loop crashed after the fault in window {}: {}", *last_fault_, run_.end.reason));
    }
  }

 private:
  void check_applied(const Evidence& evidence, const RankWindow& rank) {
    const Window& window = evidence.window;
    const Ruling& ruling = evidence.ruling(rank);
    if (ruling.stepped) return exercised();
    const bool inherited = ruling.overflow && std::ranges::any_of(window.ranks, [](const RankWindow& any) {
                             const history::Summary* opening = opening_gradient(any);
                             return opening != nullptr && !opening->finite();
                           });
    if (ruling.action != Action::apply && !inherited) return;
    violated("skipped", window.at_start(rank),
             fmt::format("window {} was clean and was skipped after the fault in window {}{}", window.index,
                         *last_fault_, inherited ? ": it began with a non-finite gradient left over" : ""));
  }

  std::optional<std::int64_t> last_fault_;
  Location end_;
  bool backing_off_ = false;
  bool killed_ = false;
  bool poisoned_ = false;
};

}  // namespace

Property recovers() {
  return {"recovers",
          "safety",
          "After a passing fault, clean windows are applied again, unless the run stopped on purpose.",
          "A window after a fault is clean if its own losses and gradients are finite. A crash after a fault, a kill "
          "aside, is a violation too. Exercised by such a window, unless the run ends while its scale is backing off.",
          "clear the gradient on the path that skips, too",
          make_check<Recovers>};
}

}  // namespace misstep::checker

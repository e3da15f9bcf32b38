#include <fmt/format.h>

#include <algorithm>

#include "harness/checker/property.h"

namespace misstep::checker {
namespace {

class RanksAgree : public Check {
 public:
  using Check::Check;

  void on_window(const Evidence& evidence) override {
    const Window& window = evidence.window;
    if (window.ranks.size() < 2 || !window.complete() || window.poisoned_after() || parted_) return;
    exercised();
    const RankWindow& first = window.ranks[0];
    for (const RankWindow& rank : window.ranks) {
      const auto report = [&](const Location& where, const std::string& message) {
        violated("parted", where, message);
        parted_ = true;
      };
      const auto stepped = [&](const RankWindow& any) { return any.applied() || evidence.ruling(any).stepped; };
      const bool completed_apart = rank.stopped() ? first.ending == history::Ending::completed
                                                  : first.stopped() && rank.ending == history::Ending::completed;
      if (stepped(rank) != stepped(first)) {
        const RankWindow& skipper = stepped(rank) ? first : rank;
        return report(window.at_culprit(skipper),
                      fmt::format("rank {} applied window {} and rank {} skipped it", stepped(rank) ? rank.rank : 0,
                                  window.index, skipper.rank));
      }
      if (completed_apart) {
        return report(window.at(rank),
                      fmt::format("in the last window, only one of ranks 0 and {} chose to stop", rank.rank));
      }
      if (!goes_on_unchecked(evidence)) continue;
      if (rank.after().scale != first.after().scale) {
        return report(
            at_drift(window, rank),
            fmt::format("after window {} the ranks went on with different scales: {:g} on rank 0, {:g} on rank {}",
                        window.index, first.after().scale, rank.after().scale, rank.rank));
      }
      if (rank.after().weights.digest != first.after().weights.digest) {
        return report(
            at_drift(window, rank),
            fmt::format("after window {} ranks 0 and {} went on with different weights", window.index, rank.rank));
      }
    }
  }

 private:
  /// A difference is tolerated until the declared check, which must then end the run.
  [[nodiscard]] bool goes_on_unchecked(const Evidence& evidence) const {
    return (!run_.policy.replica_check || evidence.rulings.replica_check_due) &&
           !std::ranges::all_of(evidence.window.ranks, &RankWindow::stopped);
  }

  static Location at_drift(const Window& window, const RankWindow& rank) {
    for (const RankWindow& any : window.ranks) {
      for (const BatchRecord& batch : any.batches) {
        if (batch.has_fault({FaultKind::rank_drift})) return window.at(any, batch);
      }
    }
    return window.at_culprit(rank);
  }

  bool parted_ = false;
};

}  // namespace

Property ranks_agree() {
  return {"ranks-agree",
          "safety",
          "Ranks take the same decisions, and never go on with different weights or scales past their declared check.",
          "After each window the ranks' decisions, scales and digests are compared. Without a `replica_check`, any "
          "difference counts at once. Exercised on two or more ranks.",
          "reduce the skip flag over the ranks before acting on it, and compare digests now and then",
          make_check<RanksAgree>};
}

}  // namespace misstep::checker

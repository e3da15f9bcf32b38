#include <fmt/format.h>

#include <algorithm>

#include "harness/checker/property.h"

namespace misstep::checker {
namespace {

class BatchUsedOnce : public Check {
 public:
  using Check::Check;

  void on_window(const Evidence& evidence) override {
    const Window& window = evidence.window;
    next_batch_ = evidence.rulings.declared.last + 1;
    if (const auto& missing = evidence.rulings.missing_batch) {
      violated("never-run", *missing, fmt::format("batch {} was not run in window {}", *missing->batch, window.index));
    }
    in_step_ = in_step_ && !evidence.rulings.missing_batch && !evidence.rulings.stray_batch;
    for (const RankWindow& rank : window.ranks) {
      for (const history::FaultFired& fault : rank.faults) in_step_ = in_step_ && fault.kind != FaultKind::rank_short;
      const bool left_open = rank.ending == history::Ending::completed && !rank.end && !rank.batches.empty();
      if (in_step_ && left_open && evidence.rulings.declared.steps) {
        violated("unapplied", window.at(rank),
                 fmt::format("the run completed without closing window {}", window.index));
      }
      if (window.poisoned_before() || !window.complete()) continue;
      check_window(evidence, rank);
      const auto& ledger = evidence.ledgers[rank.rank];
      if (!ledger || !evidence.is_common_update() || !admit(*ledger)) continue;
      if (ledger->stale_rank) report_stale(window, window.ranks[*ledger->stale_rank]);
      for (const RankWindow& source : window.ranks) check_batches(evidence, *ledger, source);
    }
  }

  void on_end() override {
    if (in_step_ && run_.end.outcome == Outcome::completed && next_batch_ < run_.calendar.batches()) {
      violated("never-run", {.batch = next_batch_},
               fmt::format("the run completed without batches {} to {}", next_batch_, run_.calendar.batches() - 1));
    }
  }

 private:
  /// What can be told without a ledger, which a skipped or non-finite window does not have.
  void check_window(const Evidence& evidence, const RankWindow& rank) {
    const Window& window = evidence.window;
    const Ruling& ruling = evidence.ruling(rank);
    if (ruling.action == Action::apply && !ruling.stepped) {
      violated("unapplied", window.at(rank), fmt::format("window {} was sound and was never applied", window.index));
    }
    if (ruling.action == Action::discard && rank.applied()) {
      violated(
          "tail", window.at(rank),
          fmt::format("window {} was applied, and `tail: {}` leaves it out", window.index, name_of(run_.policy.tail)));
    }
    if (!ruling.overflow) return;
    const history::Summary* opening = opening_gradient(rank);
    if (opening != nullptr && !opening->finite() && rank.applied()) report_stale(window, rank);
    for (std::size_t b = 0; b < rank.batches.size(); ++b) {
      if (!ruling.accepted[b] && rank.batches[b].bad_gradient()) report_entered(window, rank, rank.batches[b]);
    }
  }

  void check_batches(const Evidence& evidence, const Ledger& ledger, const RankWindow& source) {
    for (std::size_t b = 0; b < source.batches.size(); ++b) {
      const BatchRecord& batch = source.batches[b];
      const std::vector<double>& weights = ledger.weights[source.rank][b];
      if (!evidence.ruling(source).accepted[b]) {
        if (ledger.weight_of(source.rank, b) != 0) report_entered(evidence.window, source, batch);
        continue;
      }
      std::int64_t next_sample = 0;
      bool twice = false;
      bool gap = false;
      for (std::size_t p = 0; p < weights.size(); ++p) {
        const Pass& pass = batch.passes[p];
        const bool weightless = pass.ran_backward() && pass.forward.units == 0;
        if (weights[p] == 0 && !weightless) continue;
        twice = twice || pass.forward.first_sample < next_sample;
        gap = gap || pass.forward.first_sample > next_sample;
        next_sample = pass.forward.first_sample + pass.forward.samples;
      }
      if (twice) {
        violated("twice", evidence.window.at(source, batch),
                 fmt::format("samples of batch {} entered the update twice", batch.number()));
      } else if (gap || next_sample != batch.batch.samples) {
        violated(
            "lost", evidence.window.at(source, batch),
            fmt::format("{}batch {} never reached the update", next_sample > 0 ? "a part of " : "", batch.number()));
      }
    }
  }

  void report_stale(const Window& window, const RankWindow& rank) {
    violated("stale", window.at_start(rank),
             fmt::format("a gradient left over from before window {} entered its update", window.index));
  }

  void report_entered(const Window& window, const RankWindow& rank, const BatchRecord& batch) {
    violated("entered", window.at(rank, batch),
             fmt::format("the policy drops batch {}, and its gradient entered the window", batch.number()));
  }

  std::int64_t next_batch_ = 0;
  bool in_step_ = true;
};

}  // namespace

Property batch_used_once() {
  return {
      "batch-used-once",
      "policy",
      "A batch enters exactly one update, unless the policy drops it.",
      "The ledger shows which backward passes are in each update, and whether the gradient was clear when the "
      "window opened. The parts of a split batch must cover it once. Exercised by any update with a finite gradient.",
      "clear the gradient once per window, on every path that ends one",
      make_check<BatchUsedOnce>};
}

}  // namespace misstep::checker

#include <fmt/format.h>

#include <algorithm>

#include "harness/checker/property.h"
#include "harness/checker/sketch.h"

namespace misstep::checker {
namespace {

constexpr double kWeightTolerance = 1e-4;
/// The step is a small difference between two large states, so the states are held to fp32's own rounding.
constexpr double kStateRounding = 1.5e-6;

class AccumulationExact : public Check {
 public:
  explicit AccumulationExact(const Run& run) : Check(run), stepped_before_(run.policy.ranks) {}

  void on_window(const Evidence& evidence) override {
    const Window& window = evidence.window;
    if (const auto& stray = evidence.rulings.stray_batch) {
      violated("window", *stray,
               fmt::format("batch {} was run in window {}, which should hold batches {} to {}", *stray->batch,
                           window.index, evidence.rulings.declared.first, evidence.rulings.declared.last));
    }
    for (const RankWindow& rank : window.ranks) {
      const auto& ledger = evidence.ledgers[rank.rank];
      if (!ledger || window.poisoned_after() || !evidence.is_common_update() || !admit(*ledger)) continue;
      if (ledger->stale_rank) {
        violated("stale", window.at(window.ranks[*ledger->stale_rank]),
                 fmt::format("the update of window {} holds a gradient that is none of its batches'", window.index));
      }
      for (const RankWindow& source : window.ranks)
        check_weights(evidence, *ledger, source, evidence.ruling(rank).divisor);
      check_clip(window, rank);
      check_step(window, rank);
    }
    for (const RankWindow& rank : window.ranks) {
      if (rank.applied() || evidence.ruling(rank).stepped) stepped_before_[rank.rank] = true;
    }
  }

 private:
  void check_weights(const Evidence& evidence, const Ledger& ledger, const RankWindow& source, double divisor) {
    for (std::size_t b = 0; b < source.batches.size(); ++b) {
      const BatchRecord& batch = source.batches[b];
      const auto units = static_cast<double>(batch.batch.units);
      const double share = !evidence.ruling(source).accepted[b]        ? 0
                           : run_.policy.normalise == Normalise::units ? units
                                                                       : 1;
      const double declared = share / divisor;
      const double measured = ledger.weight_of(source.rank, b);
      if (!nearly_equal(measured, declared, kWeightTolerance)) {
        violated("weight", evidence.window.at(source, batch),
                 fmt::format("batch {} has the weight {:.6g} in its update, and `normalise: {}` gives it {:.6g}",
                             batch.number(), measured, name_of(run_.policy.normalise), declared));
        continue;
      }
      for (std::size_t p = 0; p < batch.passes.size() && units > 0; ++p) {
        const Pass& pass = batch.passes[p];
        const double part = pass.ran_backward() ? declared * static_cast<double>(pass.forward.units) / units : 0;
        if (nearly_equal(ledger.weights[source.rank][b][p], part, kWeightTolerance)) continue;
        violated("part", evidence.window.at(source, batch),
                 fmt::format("a part of batch {} has the weight {:.6g}, and its share of the units gives it {:.6g}",
                             batch.number(), ledger.weights[source.rank][b][p], part));
      }
    }
  }

  void check_clip(const Window& window, const RankWindow& rank) {
    const double norm = rank.gradient->held.norm * std::abs(rank.end->multiplier);
    const double declared = run_.policy.clip_norm ? std::min(1.0, *run_.policy.clip_norm / (norm + 1e-6)) : 1;
    if (nearly_equal(rank.end->clip, declared, kWeightTolerance)) return;
    violated("clip", window.at(rank),
             fmt::format("a gradient of norm {:.6g} was clipped by a factor of {:.6g}, and the policy gives {:.6g}",
                         norm, rank.end->clip, declared));
  }

  /// The multiplier and the clip factor are the loop's word until the state shows that the step used them.
  void check_step(const Window& window, const RankWindow& rank) {
    const OptimizerPolicy& optimizer = run_.policy.optimizer;
    const history::State& before = rank.before;
    const history::State& after = rank.after();
    const bool adamw = optimizer.name == OptimizerPolicy::Name::adamw;
    const bool has_moment = adamw || optimizer.momentum != 0;
    if (has_moment && !(before.first_moment && after.first_moment)) {
      return inconclusive("the history has no first moment to verify the update against");
    }
    const double kept = adamw ? optimizer.betas[0] : has_moment ? optimizer.momentum : 1;
    const double gain = adamw                        ? 1 - kept
                        : !has_moment                ? -rank.end->lr
                        : stepped_before_[rank.rank] ? 1 - optimizer.dampening
                                                     : 1;
    Estimate expected;
    expected.add(kept, has_moment ? *before.first_moment : before.weights, kStateRounding);
    expected.add(gain * rank.end->multiplier * rank.end->clip, rank.gradient->held, 1e-3);
    if (!adamw) expected.add(gain * optimizer.weight_decay.value_or(0), before.weights);
    if (expected.fits(has_moment ? *after.first_moment : after.weights, 1, kStateRounding)) return;
    violated("step", window.at(rank),
             fmt::format("in window {} the {} did not move by the window's gradient, unscaled and clipped",
                         window.index, has_moment ? "first moment" : "weights"));
  }

  std::vector<bool> stepped_before_;  ///< SGD does not dampen a rank's first step.
};

}  // namespace

Property accumulation_exact() {
  return {"accumulation-exact",
          "policy",
          "An update's gradient is its batches' gradients, over all ranks, weighted, unscaled and clipped as declared.",
          "The ledger recovers each batch's weight, to 1 part in 10,000. The multiplier and the clip factor are then "
          "verified against the change in the first moment, or for plain SGD in the weights. Exercised by any update "
          "with a finite gradient.",
          "divide by what the window really held, and unscale before clipping",
          make_check<AccumulationExact>};
}

}  // namespace misstep::checker

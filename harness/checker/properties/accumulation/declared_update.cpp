#include <fmt/format.h>

#include <algorithm>

#include "harness/checker/ledger/sketch.h"
#include "harness/checker/properties/accumulation/checks.h"
#include "harness/support/text.h"

namespace misstep::checker {
namespace {

constexpr Cause kStaleInUpdate{"stale"};
constexpr Cause kPartWeight{"part"};
constexpr Cause kWrongStep{"step"};
constexpr Cause kClipNotAsDeclared{
    .name = "clip-not-as-declared", .fix = "change the loop, or `clip_norm`", .name_in_trainer = "clip"};
constexpr Cause kOptimizerNotAsDeclared{
    .name = "optimizer-not-as-declared", .fix = "change the optimizer, or what `optimizer` declares", .since = 2};

constexpr double kExactWeightTolerance = 1e-4;
/// A program may clip by hand, or in half precision.
constexpr double kClipTolerance = 0.02;
/// PyTorch adds this to the norm that it divides by.
constexpr double kClipEpsilon = 1e-6;
/// The step is a small difference between two large states, so the states are held to fp32's own rounding.
constexpr double kStateRounding = 1.5e-6;
/// The gradient is rounded again as it is unscaled, clipped and mixed into the moment.
constexpr double kStepRounding = 1e-3;
constexpr double kSettingTolerance = 1e-6;

class DeclaredUpdate : public Check {
 public:
  DeclaredUpdate(const Run& run, std::string_view property) : Check(run, property), stepped_before_(run.policy.ranks) {}

 private:
  void on_window(const Evidence& evidence) override {
    const Window& window = evidence.window;
    for (const RankWindow& rank : window.ranks) {
      if (evidence.harmed_after || !evidence.is_common_update() || !admit(window, rank)) continue;
      run_.known.exhaustive ? check_trainer(evidence, rank) : check_program(evidence, rank);
    }
    for (const RankWindow& rank : window.ranks) {
      if (run_.known.exhaustive && (rank.applied || evidence.ruling(rank).stepped)) stepped_before_[rank.rank] = true;
    }
  }

  void on_end() override {
    if (!run_.known.exhaustive && run_.is_main && !run_.profile.samples.empty()) check_settings();
  }

  void check_trainer(const Evidence& evidence, const RankWindow& rank) {
    const Window& window = evidence.window;
    exercised();
    if (const auto stale =
            std::ranges::find_if(window.ranks, [](const RankWindow& any) { return any.weights.stale.has_value(); });
        stale != window.ranks.end()) {
      found(kStaleInUpdate, window.at(*stale), "",
            fmt::format("the update of window {} holds a gradient that is none of its batches'", window.index));
    }
    check_weights(evidence, rank, 1 / evidence.ruling(rank).divisor, kExactWeightTolerance);
    check_clip_factor(window, rank);
    check_step(window, rank);
  }

  void check_program(const Evidence& evidence, const RankWindow& rank) {
    if (rank.rank > 0) return;
    if (run_.is_main && evidence.window.quiet && rank.applied && checks("clip_norm"))
      check_clip_limit(evidence.window, rank);
    const double tolerance = weight_tolerance(evidence.start);
    const auto weights = run_.known.declares("normalise") ? weights_of(evidence.window, tolerance) : std::nullopt;
    if (!weights || follow_scale_ || !checks("normalise")) return;
    exercised();
    const double unit = 1 / evidence.ruling(rank).divisor;
    // Of a loss with several terms, only the proportions are known.
    const double own_unit =
        weights->total / (run_.policy.normalise == Normalise::units ? weights->units : weights->batches);
    check_weights(evidence, rank, std::copysign(weights->one_term ? unit : own_unit, rank.weights.total()), tolerance);
    if (!weights->one_term && !nearly_equal(own_unit, unit, tolerance))
      inconclusive("the loss has several terms, so the total of its weights cannot be held to `normalise`");
  }

  /// `unit` is the weight of one unit under `normalise: units`, and otherwise of one batch.
  void check_weights(const Evidence& evidence, const RankWindow& rank, double unit, double tolerance) {
    for (const RankWindow& source : evidence.window.ranks) {
      for (std::size_t b = 0; b < source.batches.size(); ++b) {
        const BatchRecord& batch = source.batches[b];
        const bool by_units = run_.policy.normalise == Normalise::units;
        const bool accepted = evidence.ruling(source).accepted[b];
        const double declared = !accepted ? 0 : unit * (by_units ? batch.weighted_units() : 1);
        const double measured = rank.weights.of(source.rank, batch);
        // In a program, a zero gradient may have been cleared or kept.
        if (!run_.known.exhaustive && !batch.gave_gradient) continue;
        if (!nearly_equal(measured, declared, tolerance)) {
          found(kWeightNotAsDeclared, evidence.window.at(source, batch), batch.loss_source(),
                fmt::format("batch {} has the weight {:.6g} in its update, and `normalise: {}` gives it {:.6g}",
                            batch.number(), measured, name_of(run_.policy.normalise), declared));
        } else if (run_.known.exhaustive) {
          check_parts(evidence.window.at(source, batch), batch, rank.weights, declared);
        }
      }
    }
  }

  void check_parts(const Location& where, const BatchRecord& batch, const Weights& weights, double declared) {
    const auto units = static_cast<double>(batch.units());
    for (const Pass& pass : batch.passes) {
      const double part = pass.ran_backward() ? declared * static_cast<double>(pass.forward.units) / units : 0;
      if (units == 0 || nearly_equal(weights.of(pass), part, kExactWeightTolerance)) continue;
      found(kPartWeight, where, "",
            fmt::format("a part of batch {} has the weight {:.6g}, and its share of the units gives it {:.6g}",
                        batch.number(), weights.of(pass), part));
    }
  }

  void check_clip_factor(const Window& window, const RankWindow& rank) {
    const double norm = rank.gradient->held.norm * std::abs(rank.end->multiplier);
    const double declared = run_.policy.clip_norm ? std::min(1.0, *run_.policy.clip_norm / (norm + kClipEpsilon)) : 1;
    if (nearly_equal(rank.end->clip, declared, kExactWeightTolerance)) return;
    found(kClipNotAsDeclared, window.at(rank), "",
          fmt::format("a gradient of norm {:.6g} was clipped by a factor of {:.6g}, and the policy gives {:.6g}", norm,
                      rank.end->clip, declared));
  }

  void check_clip_limit(const Window& window, const RankWindow& rank) {
    const auto limit = rank.clip_limit();
    const auto declared = run_.policy.clip_norm;
    const double norm = rank.applied_norm();
    // Clipping by hand shows only in the norm. A LibTorch loop clips where the probe does not look.
    if (declared ? (limit ? nearly_equal(*limit, *declared, kClipTolerance) : norm <= *declared * (1 + kClipTolerance))
                 : !limit)
      return;
    found(kClipNotAsDeclared, window.at(rank), rank.step_source(),
          fmt::format(
              "window {} was {}, and `clip_norm` is declared as {}", window.index,
              limit ? fmt::format("clipped to {:.4g}", *limit) : fmt::format("applied with a norm of {:.4g}", norm),
              declared ? fmt::format("{:g}", *declared) : "null"));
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
    expected.add(gain * rank.end->multiplier * rank.end->clip, rank.gradient->held, kStepRounding);
    if (!adamw) expected.add(gain * optimizer.weight_decay.value_or(0), before.weights);
    if (expected.fits(has_moment ? *after.first_moment : after.weights, 1, kStateRounding)) return;
    found(kWrongStep, window.at(rank), "",
          fmt::format("in window {} the {} did not move by the window's gradient, unscaled and clipped", window.index,
                      has_moment ? "first moment" : "weights"));
  }

  /// `optimizer.lr` is for schedule-follows-updates.
  void check_settings() {
    const history::Start& start = *run_.profile.start;
    const OptimizerPolicy& declared = run_.policy.optimizer;
    const UpdateSample& first = run_.profile.samples.front();
    const auto differs = [&](std::string_view key, const std::string& seen, const std::string& wanted) {
      found(kOptimizerNotAsDeclared, first.where, first.step_source,
            fmt::format("the optimizer has {}, and `optimizer.{}` is declared as {}", seen, key, wanted));
    };
    const auto compare = [&](const std::string& key, std::optional<double> seen, double wanted) {
      if (!start.optimizer || !checks("optimizer." + key) || (seen && nearly_equal(*seen, wanted, kSettingTolerance)))
        return;
      differs(key, seen ? fmt::format("{:g} for {}", *seen, key) : "no " + key, fmt::format("{:g}", wanted));
    };
    if (start.optimizer && checks("optimizer.name") && folded(*start.optimizer) != name_of(declared.name))
      differs("name", "the type " + *start.optimizer, std::string(name_of(declared.name)));
    if (declared.weight_decay) compare("weight_decay", start.weight_decay, *declared.weight_decay);
    compare("betas", start.beta1, declared.betas[0]);
    compare("betas", start.beta2, declared.betas[1]);
    compare("eps", start.eps, declared.eps);
    compare("momentum", start.momentum.value_or(0), declared.momentum);
    compare("dampening", start.dampening.value_or(0), declared.dampening);
    compare("nesterov", start.nesterov.value_or(false) ? 1 : 0, declared.nesterov ? 1 : 0);
  }

  bool follow_scale_ = weights_follow_the_scale(run_);
  std::vector<bool> stepped_before_;  ///< SGD does not dampen a rank's first step.
};

}  // namespace

std::unique_ptr<Check> check_declared_update(const Run& run, std::string_view property) {
  return make_check<DeclaredUpdate>(run, property);
}

}  // namespace misstep::checker

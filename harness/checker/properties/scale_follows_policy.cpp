#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <utility>

#include "harness/checker/ledger/sketch.h"
#include "harness/checker/property.h"
#include "harness/support/text.h"

namespace misstep::checker {
namespace {

constexpr std::string_view kChangeTheScaler = "change the scaler, or what `scaler` declares";
constexpr Cause kWrongInitialScale{.name = "not-as-declared", .fix = kChangeTheScaler, .name_in_trainer = "initial"};
constexpr Cause kWrongNextScale{.name = "not-as-declared", .fix = kChangeTheScaler, .name_in_trainer = "step"};
constexpr Cause kMovesWithin{"within", "call `scaler.update()` once for each window, after its last optimizer's step"};
constexpr Cause kNeverBacksOff{
    .name = "never-backs-off", .fix = "call `scaler.update()` on the path that skips, too", .since = 2};
constexpr Cause kScalerReplaced{.name = "scaler-replaced",
                                .fix = "make the GradScaler once, beside the optimizer",
                                .gravity = Gravity::choice,
                                .key = "scaler",
                                .since = 2};
constexpr Cause kUnexplainedScale{
    .name = "unexplained",
    .fix = "update the scale once for each window: down after an overflow, and up after a run of clean ones",
    .gravity = Gravity::choice,
    .since = 2};

constexpr double kScaleTolerance = 1e-6;
/// No known scaler waits for more than two overflows in a row before it backs off. This leaves room.
constexpr std::int64_t kMostOverflowsAtOneScale = 3;

class ScaleFollowsPolicy : public Check {
 public:
  using Check::Check;

 private:
  void on_window(const Evidence& evidence) override {
    const Window& window = evidence.window;
    for (const RankWindow& rank : window.ranks) {
      if ((rank.batches.empty() && !rank.end) || (!run_.known.exhaustive && evidence.harmed_before)) continue;
      if (window.index == 0 && run_.is_main) check_initial(window, rank);
      run_.known.exhaustive ? check_constant(window, rank) : check_unscaled_alike(window, rank);

      const Ruling& ruling = evidence.ruling(rank);
      if (ruling.action == Action::nothing || ruling.action == Action::stop) continue;
      if (run_.known.scaled) exercised();
      if (run_.known.exhaustive || (run_.known.models_scaler() && run_.is_main)) {
        check_next(window, rank, ruling);
      } else if (run_.known.scaled && rank.rank == 0 && !rank.repeats_batch) {
        check_direction(window, rank, ruling);
      }
      if (rank.rank == 0) check_same_scaler(window, rank);
    }
  }

  void on_end() override {
    if (!replaced_) return;
    found(kScalerReplaced, *replaced_, made_at_,
          fmt::format("a new GradScaler takes over in window {}, and has to find its scale again; overflows cost the "
                      "clean run {} of its {}",
                      *replaced_->window, run_.profile.skipped,
                      counted(run_.profile.skipped + run_.profile.updates, "window")));
  }

  void check_initial(const Window& window, const RankWindow& rank) {
    const Policy& policy = run_.policy;
    const bool has_one = run_.known.exhaustive ? has_scaler(policy) : policy.scaler.has_value();
    if (!checks(has_one ? "scaler.initial" : "scaler")) return;
    const double initial = has_one ? policy.scaler->initial : 1;
    if (nearly_equal(rank.scale_at_start, initial, kScaleTolerance)) return;
    found(kWrongInitialScale, {rank.rank, 0, 0}, window.loss_source(window.at_start(rank)),
          fmt::format("the scale starts at {:g}, and the policy says {:g}", rank.scale_at_start, initial));
  }

  void check_constant(const Window& window, const RankWindow& rank) {
    double scale = rank.scale_at_start;
    for (const BatchRecord& batch : rank.batches) {
      if (batch.batch.scale != scale && !batch.has_fault({FaultKind::rank_drift})) {
        found(kMovesWithin, window.at(rank, batch), "",
              fmt::format("the scale went from {:g} to {:g} inside window {}", scale, batch.batch.scale, window.index));
      }
      scale = batch.batch.scale;
    }
  }

  /// In a program a change of scale does harm only to the gradient that is kept across it.
  void check_unscaled_alike(const Window& window, const RankWindow& rank) {
    if (!rank.applied || run_.survey.fired.contains(FaultKind::rank_drift)) return;
    const double last = rank.batches.back().batch.scale;
    // With a scaler for each optimizer the batch's scale may be the other's, and then the weights do not show it.
    const Weighting& usual = run_.profile.weighting;
    const bool moved_before_step =
        rank.scale != last && usual.total && rank.weights.measured &&
        nearly_equal(std::abs(rank.weights.total()), *usual.total * last / rank.scale, usual.tolerance);
    for (const Share& share : rank.weights.composition.shares()) {
      const Contribution& pass = *share.of;
      if (pass.rank != rank.rank || pass.empty || rank.find(pass.batch) == nullptr ||
          (pass.scale == last && !moved_before_step))
        continue;
      return found(
          kMovesWithin, window.at(rank), rank.step_source(),
          fmt::format("the scale went from {:g} to {:g} inside window {}, whose batches were then unscaled alike",
                      pass.scale, rank.scale, window.index));
    }
  }

  void check_next(const Window& window, const RankWindow& rank, const Ruling& ruling) {
    checks("scaler");
    // After a program's last batch nothing reads the scale.
    if (nearly_equal(rank.scale_after, ruling.next_scale, kScaleTolerance) || (!rank.end && rank.ending) ||
        rank.repeats_batch)
      return;
    found(kWrongNextScale, ruling.overflow ? window.at_culprit(rank) : window.at(rank), rank.step_source(),
          fmt::format("after {} window {} the scale went from {:g} to {:g}, and the policy gives {:g}",
                      ruling.overflow ? "the overflow in"
                      : ruling.judged ? "the clean"
                                      : "the dropped",
                      window.index, rank.scale, rank.scale_after, ruling.next_scale));
  }

  /// Whatever its settings, a scaler falls only after an overflow, rises only without one, and does fall in the end.
  void check_direction(const Window& window, const RankWindow& rank, const Ruling& ruling) {
    const bool is_wrong_way = ruling.overflow
                                  ? rank.scale_after > rank.scale
                                  : (rank.scale_after < rank.scale && window.quiet) || std::isinf(rank.scale_after);
    if (is_wrong_way && rank.end && run_.clean.optimizers.size() == 1 &&
        (!ruling.overflow || !rank.batches.back().last_of_epoch)) {
      found(kUnexplainedScale, window.at(rank), rank.step_source(),
            fmt::format("no scaler explains window {}: it {}, and the scale went from {:g} to {:g}", window.index,
                        ruling.overflow ? "overflowed" : "was clean", rank.scale, rank.scale_after));
    }
    has_fallen_ = has_fallen_ || rank.scale_after < rank.scale;
    const bool is_injected_nan = std::ranges::any_of(window.ranks, [](const RankWindow& any) {
      return std::ranges::any_of(any.batches, [](const BatchRecord& batch) {
        return batch.bad_loss() ||
               batch.has_fault({FaultKind::nan_grad, FaultKind::inf_grad, FaultKind::nan_activation});
      });
    });
    if (!ruling.backs_off || is_injected_nan || rank.scale_after < rank.scale) {
      overflows_ = 0;
    } else if (overflows_++ == 0) {
      first_overflow_ = window.at_culprit(rank);
    }
    // A scale that has fallen before may have reached its floor, and a gradient that stays bad has another cause.
    const bool lasts = !has_fallen_ || !run_.survey.before_faults(*window.at(rank).batch);
    if (overflows_ <= kMostOverflowsAtOneScale || !lasts || !run_.is_main) return;
    found(
        kNeverBacksOff, first_overflow_, rank.gradient ? rank.step_source() : rank.batches.back().loss_source(),
        fmt::format(
            "the scale never backs off: {} windows in a row overflowed at {:g}, so one real overflow ends all learning",
            overflows_, rank.scale));
  }

  void check_same_scaler(const Window& window, const RankWindow& rank) {
    if (!rank.gradient || !rank.gradient->scaler) return;
    const auto earlier = std::exchange(scaler_, rank.gradient->scaler);
    // One that takes up the last one's scale, as after loading a checkpoint, loses nothing.
    const bool keeps_scale = rank.scale == last_scale_ && rank.scale != run_.clean.first_scale;
    if (earlier && earlier != scaler_ && !keeps_scale && !replaced_ &&
        run_.survey.before_faults(rank.batches.back().number())) {
      replaced_ = window.at_start(rank);
      made_at_ = rank.gradient->scaler_made_at.value_or("");
    }
    last_scale_ = rank.scale_after;
  }

  std::int64_t overflows_ = 0;  ///< In a row, at one scale.
  Location first_overflow_;
  bool has_fallen_ = false;
  std::optional<std::int64_t> scaler_;
  double last_scale_ = 1;
  std::optional<Location> replaced_;
  std::string made_at_;
};

}  // namespace

Property scale_follows_policy() {
  return {
      "scale-follows-policy",
      "policy",
      "The loss scale is constant within a window and follows the declared scaler.",
      "The scale is read at every batch and after every window, and compared with a model of the scaler that is "
      "fed the measured overflows. Where none is declared, it must fall after overflows and only then. Exercised in "
      "fp16 with a scaler.",
      "update the scale once per window, from that window's overflow",
      {make_check<ScaleFollowsPolicy>},
      "a GradScaler"};
}

}  // namespace misstep::checker

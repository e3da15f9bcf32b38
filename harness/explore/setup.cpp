#include "harness/explore/setup.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "harness/explore/draw.h"
#include "harness/explore/run_layout.h"
#include "harness/explore/scenario_text.h"

namespace misstep::explore {
namespace {

/// A run is not made longer than this to reach an edge.
constexpr std::int64_t kFarthestWindow = 64;
/// One window before a fault, its own, and two in which what it left behind shows.
constexpr std::int64_t kLeastWindows = 4;

// How often a case gets each feature. They are weights and no thresholds: other values find the same bugs sooner or
// later, but change which case a seed and a number stand for.

/// State that a skip or a resume can spoil, at almost no cost: the schedule, the random state, the average.
constexpr int kSchedulePercent = 75;
constexpr int kDropoutPercent = 60;
constexpr int kEmaPercent = 40;
/// Uneven windows and batches, which are what tells a wrong weight from a right one.
constexpr int kTailWindowPercent = 65;
constexpr int kShortBatchPercent = 35;
/// Another optimizer or growth interval than the default, which most users have.
constexpr int kAlternativePercent = 25;
/// Several ranks and BatchNorm slow a case down, and the strategies that need them ask for them.
constexpr int kCostlyPercent = 20;
/// A patience or a bucket so small that even a short run meets it.
constexpr int kTightLimitPercent = 15;
/// Of the runs that evaluate.
constexpr int kBestCheckpointPercent = 70;
/// Options that few faults have a bearing on.
constexpr int kRarePercent = 10;

/// A small model meets the same edges sooner.
constexpr int kWidth = 8;
constexpr int kSequenceLength = 8;
constexpr int kSpikingSteps = 4;
/// Splits even that model's gradient into several all-reduces.
constexpr int kSmallBucketBytes = 256;
/// The customary values.
constexpr double kDropout = 0.1;
constexpr double kMomentum = 0.9;
/// Low enough that one update moves the average by far more than rounding.
constexpr double kEmaDecay = 0.9;
/// Two doublings take it past the end of fp32.
constexpr double kScaleNearCeiling = 1e38;

class SetupDraw {
 public:
  SetupDraw(const Space& space, const Needs& needs, Reach reach) : space_(space), needs_(needs), reach_(reach) {}

  std::vector<Setting> draw() {
    choose_loop();
    choose_model();
    choose_extras();
    // What a preset gives depends on the precision, the window and the ranks.
    if (const auto scenario = space_.scenario_of(point_)) choose_limits(scenario->trainer);
    if (const auto scenario = space_.scenario_of(point_)) choose_length(*scenario);
    return std::move(point_.settings);
  }

 private:
  using Scale = Needs::Scale;

  template <typename Value>
  void set(std::string_view path, const Value& value) {
    if (!is_open(path)) return;
    std::erase_if(point_.settings, [&](const Setting& setting) { return setting.path == path; });
    point_.settings.push_back({std::string(path), json_of(value)});
  }

  [[nodiscard]] bool is_open(std::string_view path) const { return space_.is_open(path, reach_); }

  void choose_loop() {
    using enum Precision;
    set("trainer.precision", needs_.scale == Scale::any    ? one_of({fp32, fp32, bf16, fp16, fp16})
                             : needs_.scale == Scale::none ? one_of({fp32, bf16})
                                                           : fp16);
    set("trainer.accumulation", needs_.streak ? one_of({1, 1, 2, 3}) : one_of({1, 2, 2, 3, 3, 4, 5}));
    set("trainer.ranks", needs_.several_ranks || percent(kCostlyPercent) ? one_of({2, 2, 2, 2, 3, 4}) : 1);
  }

  void choose_model() {
    using enum ModelKind;
    const Workload& written = space_.scenario().workload;
    // Data, a holdout and BatchNorm each suit only some models, so writing one of them chooses the model.
    const bool is_free = is_open("workload.model") && !written.data && written.holdout == 0 && !written.batch_norm;
    const ModelKind model = !is_free            ? written.model
                            : needs_.batch_norm ? mlp
                                                : one_of({mlp, mlp, mlp, mlp, snn, snn, lm, lm, ctc, detector});
    if (is_free) set("workload.model", model);
    if (model == mlp && (needs_.batch_norm || percent(kCostlyPercent))) set("workload.batch_norm", true);
    if (percent(kDropoutPercent)) set("workload.dropout", kDropout);
    set("workload.batch_size", one_of({1, 2, 2, 3, 3, 4, 4, 5}));
    set("workload.width", kWidth);
    set("workload.depth", one_of({1, 1, 2}));
    if (model != mlp && !written.data) set("workload.length", model == snn ? kSpikingSteps : kSequenceLength);
  }

  void choose_extras() {
    using enum SchedulePolicy::Name;
    // An optimizer's options, its learning rate above all, were chosen for that optimizer.
    if (!space_.writes("trainer.optimizer") && percent(kAlternativePercent)) {
      set("trainer.optimizer.name", OptimizerPolicy::Name::sgd);
      set("trainer.optimizer.momentum", one_of({0.0, kMomentum, kMomentum}));
    }
    if (percent(kSchedulePercent)) set("trainer.schedule.name", one_of({warmup, cosine, one_cycle}));
    if (percent(kRarePercent)) set("trainer.schedule.every", SchedulePolicy::Every::epoch);
    if (percent(kEmaPercent)) set("trainer.ema", kEmaDecay);
    if (percent(needs_.early_stop ? kBestCheckpointPercent : kRarePercent))
      set("trainer.checkpoint.every", between(1, 3));
    if (percent(kRarePercent)) set("trainer.activation_checkpointing", true);
    if (percent(kTightLimitPercent)) set("bucket_bytes", kSmallBucketBytes);
  }

  void choose_limits(const Policy& policy) {
    // Someone else's patience and first scale are part of what is being tested.
    const bool is_ours = !space_.has_foreign_preset();
    if (is_ours && policy.patience && (needs_.streak || percent(kTightLimitPercent)))
      set("trainer.patience.limit", one_of({1, 1, 2, 2, 3, needs_.streak ? 2 : 0}));
    if (is_ours && needs_.spike) set("trainer.spike.windows", between(1, 2));
    if (is_ours && needs_.early_stop) {
      set("trainer.early_stop.patience", between(1, 2));
      if (coin_flip()) set("trainer.early_stop.every", 1);
    }
    if (policy.precision != Precision::fp16 || !policy.scaler) return;

    const double floor = policy.scaler->min.value_or(1);
    if (is_ours) {
      // The default overflows by itself for the first few windows, which are all that a short run has.
      set("trainer.scaler.initial", needs_.scale == Scale::near_floor ? floor * one_of({1, 2, 4})
                                    : needs_.scale == Scale::near_ceiling
                                        ? kScaleNearCeiling
                                        : std::max(floor, one_of({16.0, 256.0, 256.0, 1024.0, 65536.0})));
    }
    if (needs_.scale == Scale::near_ceiling) {
      set("trainer.scaler.interval", 1);
    } else if (needs_.scale == Scale::growing || percent(kAlternativePercent)) {
      set("trainer.scaler.interval", between(1, 3));
    }
  }

  [[nodiscard]] std::int64_t windows_needed(const Policy& policy) const {
    const std::int64_t patience = policy.patience ? policy.patience->limit : 0;
    std::int64_t windows = kLeastWindows + (needs_.streak ? 2 * patience + 1 : 0) +
                           (needs_.spike && policy.spike ? policy.spike->windows : 0);
    if (const auto& scaler = policy.scaler; scaler && needs_.scale == Scale::near_floor && scaler->backoff < 1) {
      const double back_offs = std::log(scaler->min.value_or(1) / scaler->initial) / std::log(scaler->backoff);
      windows += static_cast<std::int64_t>(std::clamp<double>(back_offs + scaler->hysteresis, 0, kFarthestWindow));
    } else if (scaler && needs_.scale >= Scale::growing && scaler->interval < kFarthestWindow) {
      windows += scaler->delay + scaler->interval;
    }
    return std::min(windows, kFarthestWindow);
  }

  void choose_length(const Scenario& scenario) {
    const Policy& policy = scenario.trainer;
    const std::int64_t needed = windows_needed(policy);
    const std::int64_t epochs = !is_open("workload.epochs") ? scenario.workload.epochs
                                : needs_.early_stop         ? one_of({4, 5})
                                                            : one_of({1, 2, 2, 3});
    const std::int64_t tail = percent(kTailWindowPercent) ? between(0, policy.accumulation - 1) : 0;
    const std::int64_t batches = (needed + epochs - 1) / epochs * policy.accumulation + tail;
    const std::int64_t batch_size = scenario.workload.batch_size;
    const std::int64_t missing = percent(kShortBatchPercent) ? between(0, batch_size - 1) : 0;
    set("workload.samples", (batches * batch_size - missing) * policy.ranks + between(0, policy.ranks - 1));
    if (is_open("workload.samples")) return set("workload.epochs", epochs);

    // The epoch's length is given, so the room must come from more epochs, or else from smaller windows.
    const std::int64_t windows = std::ssize(planned_layout(scenario).windows);
    const std::int64_t in_epoch = std::max<std::int64_t>(1, windows / scenario.workload.epochs);
    set("workload.epochs",
        std::max<std::int64_t>((needed + in_epoch - 1) / in_epoch, std::min<std::int64_t>(epochs, 2)));
    if (!is_open("workload.epochs") && windows < needed) set("trainer.accumulation", 1);
  }

  const Space& space_;
  const Needs& needs_;
  Reach reach_;
  Case point_;
};

}  // namespace

std::vector<Setting> draw_settings(const Space& space, const Needs& needs, Reach reach) {
  return SetupDraw(space, needs, reach).draw();
}

}  // namespace misstep::explore

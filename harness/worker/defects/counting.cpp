// Defects in the schedule, the loss scale and the patience count.

#include "harness/worker/defects/defects.h"

namespace misstep::defects {
namespace {

struct SchedulerEachMicrobatch : Trainer {
  using Trainer::Trainer;
  void advance_schedule(bool /*applied*/) override { progress_.schedule_step += window_.end - window_.first; }
};

struct SchedulerAdvancesOnSkip : Trainer {
  using Trainer::Trainer;
  void advance_schedule(bool /*applied*/) override { ++progress_.schedule_step; }
};

struct EmaEachMicrobatch : Trainer {
  using Trainer::Trainer;
  void end_batch(bool all_losses_finite) override {
    if (policy_.ema) flat_.ema.lerp_(flat_.weights, 1 - *policy_.ema);
    Trainer::end_batch(all_losses_finite);
  }
};

struct ScaleNeverBacksOff : Trainer {
  using Trainer::Trainer;
  kernels::GuardRules rules() override {
    kernels::GuardRules rules = Trainer::rules();
    rules.scaler.backoff = 1;
    return rules;
  }
};

struct ScaleGrowsToInf : Trainer {
  using Trainer::Trainer;
  kernels::GuardRules rules() override {
    kernels::GuardRules rules = Trainer::rules();
    rules.scaler.refuse_infinite = false;
    return rules;
  }
};

/// Compares the count with the limit before it has counted.
struct PatienceOffByOne : Trainer {
  using Trainer::Trainer;
  void count_bad_loss() override {
    Trainer::count_bad_loss();
    tally_.out_of_patience = guard_.last_read().state.patience > policy_.patience->limit ? 1 : 0;
  }
  kernels::GuardRules rules() override {
    kernels::GuardRules rules = Trainer::rules();
    if (rules.patience_limit >= 0) ++rules.patience_limit;
    return rules;
  }
};

struct PatienceNeverReset : Trainer {
  using Trainer::Trainer;
  void end_batch(bool /*all_losses_finite*/) override {}
  kernels::GuardRules rules() override {
    kernels::GuardRules rules = Trainer::rules();
    rules.patience_resets_when_clean = false;
    return rules;
  }
};

struct SkipsForeverAtMinScale : Trainer {
  using Trainer::Trainer;
  kernels::GuardRules rules() override {
    kernels::GuardRules rules = Trainer::rules();
    rules.scaler.stop_at_min = false;
    if (rules.scaler.enabled) rules.patience_limit = -1;
    return rules;
  }
};

struct SkipsForeverSilently : Trainer {
  using Trainer::Trainer;
  kernels::GuardRules rules() override {
    kernels::GuardRules rules = Trainer::rules();
    if (!rules.scaler.enabled || rules.scaler.backoff == 1) rules.patience_limit = -1;
    return rules;
  }
};

}  // namespace

std::vector<Defect> counting_defects() {
  return {{"scheduler-each-microbatch", plant<SchedulerEachMicrobatch>},
          {"scheduler-advances-on-skip", plant<SchedulerAdvancesOnSkip>},
          {"ema-each-microbatch", plant<EmaEachMicrobatch>},
          {"scale-never-backs-off", plant<ScaleNeverBacksOff>},
          {"scale-grows-to-inf", plant<ScaleGrowsToInf>},
          {"patience-off-by-one", plant<PatienceOffByOne>},
          {"patience-never-reset", plant<PatienceNeverReset>},
          {"skips-forever-at-min-scale", plant<SkipsForeverAtMinScale>},
          {"skips-forever-silently-bf16", plant<SkipsForeverSilently>}};
}

}  // namespace misstep::defects

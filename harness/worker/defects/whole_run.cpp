// Defects that show only over many windows, or between them.

#include <cmath>
#include <cstdlib>

#include "harness/worker/defects/defects.h"

namespace misstep::defects {
namespace {

/// As when the optimizer is made before a new head is put on.
struct OptimizerMissesLayer : Trainer {
  OptimizerMissesLayer(const Policy& policy, Model model, DataSource& data, TrainerOptions options)
      : Trainer(policy, without_last_layer(std::move(model)), data, std::move(options)) {}

  static Model without_last_layer(Model model) {
    model.parameters.erase(model.parameters.end() - 2, model.parameters.end());
    return model;
  }
};

struct LeftInEvalMode : Trainer {
  using Trainer::Trainer;
  void set_training(bool /*training*/) override { Trainer::set_training(false); }
};

struct EvaluatesInTrainingMode : Trainer {
  using Trainer::Trainer;
  void set_training(bool /*training*/) override {}
};

struct SameOrderEachEpoch : Trainer {
  using Trainer::Trainer;
  std::vector<std::int64_t> choose_samples(std::int64_t batch) override {
    return Trainer::choose_samples(batch % timetable_.batches_per_epoch());
  }
};

struct NanMetricCountsAsBest : Trainer {
  using Trainer::Trainer;
  [[nodiscard]] bool is_best(float loss) const override { return std::isnan(loss) || Trainer::is_best(loss); }
  void count_evaluation(float loss) override { Trainer::count_evaluation(std::isnan(loss) ? HUGE_VALF : loss); }
};

struct RemovesBeforeSaving : Trainer {
  using Trainer::Trainer;
  void save_checkpoint() override {
    for (const auto& path : list_checkpoints(options_.checkpoint_folder)) std::filesystem::remove(path);
    Trainer::save_checkpoint();
  }
};

struct NanMetricResetsPatience : Trainer {
  using Trainer::Trainer;
  void count_evaluation(float loss) override {
    Trainer::count_evaluation(loss);
    if (std::isnan(loss)) record_.evaluations_since_best = 0;
  }
};

struct RanksStopApart : Trainer {
  using Trainer::Trainer;
  float share_loss(double loss, std::int64_t /*units*/) override { return static_cast<float>(loss); }
};

struct SpikeLimitIgnored : Trainer {
  using Trainer::Trainer;
  kernels::GuardRules rules() override {
    kernels::GuardRules rules = Trainer::rules();
    rules.spike_norm = 0;
    return rules;
  }
};

struct OomSkipsForever : Trainer {
  using Trainer::Trainer;
  void vote() override {
    tally_.lost_to_memory = 0;
    Trainer::vote();
  }
};

struct EmaTakesSkippedUpdate : Trainer {
  using Trainer::Trainer;
  void advance_schedule(bool applied) override {
    if (policy_.ema && !applied) flat_.ema.lerp_(flat_.weights, 1 - *policy_.ema);
    Trainer::advance_schedule(applied);
  }
};

/// Past its end the curve runs backward, as CosineAnnealingLR's does.
struct ScheduleHorizonInEpochs : Trainer {
  using Trainer::Trainer;
  [[nodiscard]] std::int64_t schedule_position() const override {
    const std::int64_t updates = std::max<std::int64_t>(timetable_.updates(), 1);
    const std::int64_t position = Trainer::schedule_position() * updates / timetable_.epochs();
    return updates - std::abs(position % (2 * updates) - updates);
  }
};

struct LossesKeptForLog : Trainer {
  using Trainer::Trainer;
  void backward(const at::Tensor& loss, const Piece& piece) override {
    Trainer::backward(loss, piece);
    log.push_back(loss);
  }
  std::vector<at::Tensor> log;
};

}  // namespace

std::vector<Defect> whole_run_defects() {
  return {{"optimizer-misses-layer", plant<OptimizerMissesLayer>},
          {"left-in-eval-mode", plant<LeftInEvalMode>},
          {"evaluates-in-training-mode", plant<EvaluatesInTrainingMode>},
          {"same-order-each-epoch", plant<SameOrderEachEpoch>},
          {"nan-metric-counts-as-best", plant<NanMetricCountsAsBest>},
          {"removes-before-saving", plant<RemovesBeforeSaving>},
          {"nan-metric-resets-patience", plant<NanMetricResetsPatience>},
          {"ranks-stop-apart", plant<RanksStopApart>},
          {"spike-limit-ignored", plant<SpikeLimitIgnored>},
          {"oom-skips-forever", plant<OomSkipsForever>},
          {"ema-takes-skipped-update", plant<EmaTakesSkippedUpdate>},
          {"schedule-horizon-in-epochs", plant<ScheduleHorizonInEpochs>},
          {"losses-kept-for-log", plant<LossesKeptForLog>}};
}

}  // namespace misstep::defects

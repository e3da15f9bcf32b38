// Defects in what a skip does, and in what it leaves behind.

#include <ATen/ops/from_blob.h>

#include <cmath>

#include "harness/worker/defects/defects.h"
#include "trainer/distributed/backend.h"

namespace misstep::defects {
namespace {

struct SkipByZeroingGradients : Trainer {
  using Trainer::Trainer;
  void update(double lr) override {
    const kernels::Decision decision = guard_.read().decision;
    if (decision.apply != 0 || decision.empty != 0 || window_.discard) return Trainer::update(lr);
    flat_.gradients.zero_();
    kernels_for(flat_.weights.device())
        ->update(flat_.update(lr, progress_.updates + 1), static_cast<const kernels::Decision*>(step.const_data_ptr()));
  }
  kernels::Decision always{.factor = 1, .apply = 1};
  at::Tensor step = at::from_blob(&always, {sizeof always}, at::kByte).to(flat_.weights.device());
};

struct GuardOnlyUnderScaler : Trainer {
  using Trainer::Trainer;
  kernels::GuardRules rules() override {
    kernels::GuardRules rules = Trainer::rules();
    rules.apply_bad_gradients = rules.apply_bad_gradients || !rules.scaler.enabled;
    return rules;
  }
};

/// Tests the norm for NaN only.
struct ClipTurnsInfIntoNan : Trainer {
  using Trainer::Trainer;
  kernels::GuardRules rules() override {
    kernels::GuardRules rules = Trainer::rules();
    rules.apply_bad_gradients = rules.apply_bad_gradients || std::isinf(guard_.read().found.sum_squares);
    return rules;
  }
};

struct NanCheckpointEvictsGood : GuardOnlyUnderScaler {
  using GuardOnlyUnderScaler::GuardOnlyUnderScaler;
  void save_checkpoint() override {
    observer_.on_checkpoint_saved(
        write_checkpoint(options_.checkpoint_folder, checkpoint(), policy_.checkpoint->keep, report_progress()));
  }
};

struct BatchnormPoisoned : Trainer {
  using Trainer::Trainer;
  void restore_buffers(const BufferSnapshot& /*snapshot*/) override {}
};

struct StaleNanGradsAfterSkip : Trainer {
  using Trainer::Trainer;
  void update(double lr) override {
    if (guard_.read().decision.apply != 0) Trainer::update(lr);
  }
};

/// Frees the graph by running backward, and then takes the `continue` that passes over both step and clearing.
struct BackwardBeforeTest : Trainer {
  using Trainer::Trainer;
  void drop_loss(const at::Tensor& loss, const Piece& piece) override {
    backward(loss, piece);
    Trainer::drop_loss(loss, piece);
  }
  void update(double lr) override {
    if (tally_.batches > 0 || guard_.read().decision.apply != 0) Trainer::update(lr);
  }
};

/// As in Python, where `loss` is rebound only when the next forward pass has returned.
struct GraphKeptByContinue : Trainer {
  using Trainer::Trainer;
  at::Tensor forward(const Piece& piece) override { return last_loss = Trainer::forward(piece); }
  at::Tensor last_loss;
};

struct SnnStateNotReset : Trainer {
  using Trainer::Trainer;
  void reset_model() override {}
};

}  // namespace

std::vector<Defect> skipping_defects() {
  return {{"skip-by-zeroing-gradients", plant<SkipByZeroingGradients>},
          {"bf16-has-no-guard", plant<GuardOnlyUnderScaler>},
          {"clip-turns-inf-into-nan", plant<ClipTurnsInfIntoNan>},
          {"nan-checkpoint-evicts-good", plant<NanCheckpointEvictsGood>},
          {"batchnorm-poisoned", plant<BatchnormPoisoned>},
          {"stale-nan-grads-after-skip", plant<StaleNanGradsAfterSkip>},
          {"backward-before-test", plant<BackwardBeforeTest>},
          {"graph-kept-by-continue", plant<GraphKeptByContinue>},
          {"snn-state-not-reset", plant<SnnStateNotReset>}};
}

}  // namespace misstep::defects

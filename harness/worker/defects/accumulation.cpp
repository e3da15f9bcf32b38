// Defects in how batches become a gradient.

#include <random>

#include "harness/worker/defects/defects.h"

namespace misstep::defects {
namespace {

/// Weighs each batch by a number of its own choosing, and corrects nothing at the window's end.
struct FixedFactor : Trainer {
  using Trainer::Trainer;
  kernels::GuardRules rules() override {
    kernels::GuardRules rules = Trainer::rules();
    rules.divisor = kernels::Divisor::ranks;
    rules.loss_divisor = 1;
    return rules;
  }
};

struct MeanOfMeans : FixedFactor {
  using FixedFactor::FixedFactor;
  double loss_factor(const Batch& /*batch*/) override { return 1 / static_cast<double>(window_.end - window_.first); }
};

struct MissingDivision : FixedFactor {
  using FixedFactor::FixedFactor;
  double loss_factor(const Batch& /*batch*/) override { return 1; }
};

struct TailWindowUnderweighted : Trainer {
  using Trainer::Trainer;
  double loss_factor(const Batch& batch) override {
    const double filled = static_cast<double>(window_.end - window_.first) / static_cast<double>(policy_.accumulation);
    return Trainer::loss_factor(batch) * std::min(filled, 1.0);
  }
};

struct ClipBeforeUnscale : Trainer {
  using Trainer::Trainer;
  kernels::GuardRules rules() override {
    // Clipping the scaled gradient to the limit is clipping the true one to the limit over the scale.
    kernels::GuardRules rules = Trainer::rules();
    rules.clip_norm /= guard_.read().state.scale;
    return rules;
  }
};

struct ZeroGradInsideWindow : Trainer {
  using Trainer::Trainer;
  void backward(const at::Tensor& loss, const Piece& piece) override {
    flat_.gradients.zero_();
    Trainer::backward(loss, piece);
  }
};

struct RetryCountsTwice : Trainer {
  using Trainer::Trainer;
  void undo_failed_pass() override {
    const std::vector<at::Tensor> sums = flat_.views(flat_.gradients);
    for (std::size_t i = 0; i < sums.size(); ++i) {
      const at::Tensor& partial = model_.parameters[i].tensor.grad();
      if (partial.defined()) sums[i].add_(partial);
    }
    kept.copy_(flat_.gradients);
    Trainer::undo_failed_pass();
    if (!buckets_.any_sent()) flat_.gradients.copy_(kept);
  }
  at::Tensor kept = flat_.gradients.clone();
};

struct UnseededShuffle : Trainer {
  using Trainer::Trainer;
  std::vector<std::int64_t> choose_samples(std::int64_t batch) override {
    return sampler_.deal(std::random_device()(), timetable_.epoch_of(batch), batch % timetable_.batches_per_epoch(),
                         rank());
  }
};

struct LossDividedByZero : Trainer {
  using Trainer::Trainer;
  at::Tensor loss_of(const Batch& batch, ForwardPass& pass) override {
    const auto units = static_cast<double>(batch.units());
    return Trainer::loss_of(batch, pass).mul(units).div(units);
  }
};

}  // namespace

std::vector<Defect> accumulation_defects() {
  return {{"mean-of-means", plant<MeanOfMeans>},
          {"missing-division", plant<MissingDivision>},
          {"tail-window-underweighted", plant<TailWindowUnderweighted>},
          {"clip-before-unscale", plant<ClipBeforeUnscale>},
          {"zero-grad-inside-window", plant<ZeroGradInsideWindow>},
          {"retry-counts-twice", plant<RetryCountsTwice>},
          {"unseeded-shuffle", plant<UnseededShuffle>},
          {"loss-divided-by-zero", plant<LossDividedByZero>}};
}

}  // namespace misstep::defects

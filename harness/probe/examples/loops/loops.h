#pragma once

// Hand-written loops for `misstep test`. Each is sound, and has one mistake if it is `careless`.

#include <ATen/CPUGeneratorImpl.h>
#include <torch/nn/modules/activation.h>
#include <torch/nn/modules/container/sequential.h>
#include <torch/nn/modules/dropout.h>
#include <torch/nn/modules/linear.h>

#include <algorithm>

#include "harness/probe/torch_subject.h"

namespace examples {

int train_with_loss_scale(bool careless);
int train_on_ranks(bool careless);
int train_in_little_memory(bool careless);
int train_and_resume(bool careless);
int train_and_stop_early(bool careless);

inline constexpr double kRate = 0.01;
inline constexpr int kFeatures = 8;
inline constexpr int kSteps = 40;
/// Bad updates in a row, after which a loop gives up.
inline constexpr int kPatience = 5;

inline torch::nn::Sequential make_net(double dropout = 0) {
  at::manual_seed(0);
  using namespace torch::nn;
  return Sequential(Linear(kFeatures, 32), Tanh(), Dropout(dropout), Linear(32, 1));
}

/// The same whenever it is asked for.
inline at::Tensor inputs_of(std::int64_t batch, std::int64_t samples = 4) {
  return at::randn({samples, kFeatures}, at::detail::createCPUGenerator(batch + 1));
}

inline at::Tensor error_of(const at::Tensor& outputs, const at::Tensor& inputs) {
  return at::mse_loss(outputs.to(at::kFloat), inputs.mean(1, /*keepdim=*/true));
}

inline bool has_finite_gradients(const torch::nn::Module& net) {
  return std::ranges::all_of(net.parameters(), [](const at::Tensor& parameter) {
    return !parameter.grad().defined() || parameter.grad().isfinite().all().item<bool>();
  });
}

inline int give_up(misstep::probe::Loop& loop) {
  loop.stop("too many bad updates in a row");
  return 1;
}

}  // namespace examples

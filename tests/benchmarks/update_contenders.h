#pragma once

// One AdamW update with loss scaling and clipping, done our way and PyTorch's way on the same memory.

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <vector>

#include "trainer/kernels/coefficients.h"
#include "trainer/kernels/kernels.h"

namespace misstep::benchmarks {

/// Flat buffers, cut into tensors of nearly equal size that each start on a cache line.
struct Model {
  Model(std::int64_t parameters, std::int64_t tensor_count, c10::Device device);

  /// Stands in for a backward pass.
  void refill_gradients() const;
  [[nodiscard]] kernels::Buffers buffers() const;

  at::Tensor weights;
  at::Tensor scaled_gradients;
  at::Tensor gradients;
  at::Tensor first_moment;
  at::Tensor second_moment;
  std::vector<kernels::Group> tensors;
};

class GuardedUpdate {
 public:
  GuardedUpdate(const Model& model, const kernels::Kernels& kernels);

  void run();
  /// The last pass of `run` alone, under its latest decision.
  void run_main_pass();
  /// The recorder's pass over the gradients.
  void summarise();
  /// Whether the latest `run` stepped and clipped. If not, it did less than PyTorch and its time means nothing.
  [[nodiscard]] bool did_all_the_work() const;

 private:
  struct Scalars {
    kernels::GuardState state;
    kernels::GradientStats stats;
    kernels::Ballot ballot;
    kernels::Decision decision;
    kernels::Summary summary;
  };

  [[nodiscard]] Scalars* scalars() const { return static_cast<Scalars*>(scalars_.data_ptr()); }

  const kernels::Kernels& kernels_;
  std::span<float> gradients_;
  kernels::Update update_;
  at::Tensor scalars_;
  at::Tensor scratch_;
};

/// The ATen calls of GradScaler.unscale_, clip_grad_norm_, a fused AdamW step, GradScaler.update and zero_grad.
class PyTorchUpdate {
 public:
  explicit PyTorchUpdate(const Model& model);

  void run();

 private:
  std::vector<at::Tensor> weights_;
  std::vector<at::Tensor> gradients_;
  std::vector<at::Tensor> first_moments_;
  std::vector<at::Tensor> second_moments_;
  std::vector<at::Tensor> steps_;
  at::Tensor scale_;
  at::Tensor growth_tracker_;
  at::Tensor found_inf_;
};

}  // namespace misstep::benchmarks

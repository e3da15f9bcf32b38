#pragma once

// A model for the update benchmark, and PyTorch's ways to make one AdamW update of it with a loss scale and clipping.

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <vector>

namespace misstep::benchmarks {

inline constexpr double kLearningRate = 1e-3;
inline constexpr double kWeightDecay = 0.01;
inline constexpr double kClipNorm = 0.01;  ///< Below every norm of the run, so that each update clips.
inline constexpr float kScale = 65536;

/// Linear layers of nearly equal size, side by side. Each gradient comes from a matrix product, as a real model's does.
struct Layers {
  Layers(std::int64_t parameters, std::int64_t width, c10::Device device);

  [[nodiscard]] at::Tensor loss() const;

  std::vector<at::Tensor> weights;
  at::Tensor inputs;
};

class PyTorchUpdate {
 public:
  explicit PyTorchUpdate(const Layers& model);

  /// One norm of the scaled gradients, and a fused step that unscales and clips through `grad_scale`. Then
  /// `zero_grad()`, which sets the gradients to None.
  void fastest();
  /// The ATen calls of GradScaler.unscale_, clip_grad_norm_, a fused step, GradScaler.update and zero_grad.
  void usual(bool set_to_none);

  void drop_gradients() const;
  [[nodiscard]] const at::Tensor& scale() const { return scale_; }

 private:
  [[nodiscard]] std::vector<at::Tensor> gradients() const;
  void step(const std::vector<at::Tensor>& gradients, const std::optional<at::Tensor>& grad_scale);

  std::vector<at::Tensor> weights_;
  std::vector<at::Tensor> first_moments_;
  std::vector<at::Tensor> second_moments_;
  std::vector<at::Tensor> steps_;
  at::Tensor scale_;
  at::Tensor growth_tracker_;
  at::Tensor found_inf_;
};

}  // namespace misstep::benchmarks

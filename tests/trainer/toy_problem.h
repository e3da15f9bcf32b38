#pragma once

#include <ATen/ATen.h>
#include <torch/nn/modules/batchnorm.h>
#include <torch/nn/modules/linear.h>

#include "trainer/module.h"
#include "trainer/trainer.h"

namespace misstep::testing {

/// A user's own module and loss: a regression on 48 samples, with its layers in checkpointable blocks.
struct Toy : torch::nn::Module {
  explicit Toy(bool batch_norm = false, double dropout_rate = 0) : dropout(dropout_rate) {
    at::manual_seed(1);
    first = register_module("first", torch::nn::Linear(6, 16));
    if (batch_norm) norm = register_module("norm", torch::nn::BatchNorm1d(16));
    second = register_module("second", torch::nn::Linear(16, 1));
    inputs = at::randn({48, 6});
    targets = inputs.sum(1, /*keepdim=*/true).sin();
  }

  void move_to(at::Device device) {
    to(device);
    inputs = inputs.to(device);
    targets = targets.to(device);
  }

  at::Tensor hidden(const at::Tensor& input) {
    return at::dropout((norm ? norm(first(input)) : first(input)).tanh(), dropout, /*train=*/true);
  }

  Model model() {
    return model_of(*this, [this](const Batch& batch, ForwardPass& pass) {
      if (before_forward) before_forward(batch);
      const at::Tensor features =
          pass.checkpoint([this](const at::Tensor& input) { return hidden(input); }, batch.tensors[0]);
      return at::mse_loss(second(features), batch.tensors[1]);
    });
  }

  [[nodiscard]] TensorData data() const { return TensorData({{inputs, targets}}); }

  /// Parameters and buffers, as one vector.
  [[nodiscard]] at::Tensor state() const {
    std::vector<at::Tensor> parts;
    for (const at::Tensor& tensor : parameters()) parts.push_back(tensor.detach().flatten());
    for (const at::Tensor& tensor : buffers()) parts.push_back(tensor.flatten().to(at::kFloat));
    return at::cat(parts);
  }

  double dropout;
  torch::nn::Linear first{nullptr};
  torch::nn::BatchNorm1d norm{nullptr};
  torch::nn::Linear second{nullptr};
  at::Tensor inputs;
  at::Tensor targets;
  std::function<void(const Batch&)> before_forward;
};

struct WindowCollector : Observer {
  void on_window_end(const WindowResult& result) override { windows.push_back(result); }
  void on_host_sync() override { ++host_syncs; }
  void on_checkpoint_refused(std::string_view tensor) override { refused.emplace_back(tensor); }

  std::vector<WindowResult> windows;
  int host_syncs = 0;
  std::vector<std::string> refused;
};

inline StopReason train(Toy& toy, const Policy& policy, const TrainerOptions& options) {
  TensorData data = toy.data();
  return Trainer(policy, toy.model(), data, options).run();
}

}  // namespace misstep::testing

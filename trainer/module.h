#pragma once

// Apart from the rest of the trainer because torch/nn's headers take long to compile.

#include <torch/nn/module.h>
#include <torch/nn/modules/batchnorm.h>

#include <memory>
#include <utility>
#include <vector>

#include "trainer/model.h"

namespace misstep {

/// Each part gets back the mode that it had, so that a BatchNorm that was frozen stays so.
inline std::function<void(bool)> mode_switch_of(torch::nn::Module& module) {
  const auto modes = std::make_shared<std::vector<std::pair<torch::nn::Module*, bool>>>();
  return [&module, modes](bool training) {
    if (training) {
      for (const auto& [part, was_training] : *modes) part->train(was_training);
      return;
    }
    *modes = {{&module, module.is_training()}};
    for (const auto& part : module.modules(/*include_self=*/false))
      modes->emplace_back(part.get(), part->is_training());
    module.eval();
  };
}

/// Describes `module`, which must already be on its device and outlive the result. Frozen parameters are left out.
inline Model model_of(const torch::nn::Module& module, decltype(Model::loss) loss) {
  Model model{.loss = std::move(loss)};
  for (const auto& item : module.named_parameters()) {
    const bool tied = std::ranges::any_of(
        model.parameters, [&](const Parameter& earlier) { return earlier.tensor.is_same(item.value()); });
    if (item.value().requires_grad() && !tied) model.parameters.push_back({item.key(), item.value()});
  }
  for (const auto& item : module.named_buffers()) model.buffers.push_back({item.key(), item.value()});
  const auto is_batch_norm = [](const torch::nn::Module& part) {
    return part.as<torch::nn::BatchNorm1d>() || part.as<torch::nn::BatchNorm2d>() || part.as<torch::nn::BatchNorm3d>();
  };
  model.mixes_samples = is_batch_norm(module) || std::ranges::any_of(module.modules(/*include_self=*/false),
                                                                     [&](auto& part) { return is_batch_norm(*part); });
  // Its mode is the trainer's to change, as its weights are.
  model.set_training = mode_switch_of(const_cast<torch::nn::Module&>(module));
  return model;
}

}  // namespace misstep

#pragma once

// Apart from the rest of the trainer because torch/nn's headers take long to compile.

#include <torch/nn/module.h>
#include <torch/nn/modules/batchnorm.h>

#include <utility>

#include "trainer/model.h"

namespace misstep {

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
  return model;
}

}  // namespace misstep

#pragma once

// Apart from the rest of the probe because torch/nn's headers take long to compile.

#include <torch/nn/module.h>
#include <torch/optim/adam.h>
#include <torch/optim/adamw.h>
#include <torch/optim/sgd.h>

#include "harness/probe/loop.h"

namespace misstep::probe {

/// Both must outlive the result. The state of Adam, AdamW and SGD is watched; of another optimizer, only the weights.
inline Subject subject_of(const torch::nn::Module& module, const torch::optim::Optimizer& optimizer) {
  Subject subject;
  for (const auto& group : optimizer.param_groups()) {
    for (const at::Tensor& parameter : group.params()) {
      if (parameter.requires_grad()) subject.parameters.push_back(parameter);
    }
  }
  for (const auto& item : module.named_parameters()) subject.model_parameters.emplace_back(item.key(), item.value());
  subject.is_training = [&module] { return module.is_training(); };
  subject.buffers = [&module] { return module.buffers(); };
  subject.other_optimizer_state = [&optimizer, parameters = subject.parameters] {
    std::vector<at::Tensor> tensors;
    for (const at::Tensor& parameter : parameters) {
      const auto found = optimizer.state().find(parameter.unsafeGetTensorImpl());
      const auto* state = found != optimizer.state().end() ? found->second.get() : nullptr;
      if (const auto* adam = dynamic_cast<const torch::optim::AdamParamState*>(state)) {
        tensors.insert(tensors.end(), {adam->exp_avg(), adam->exp_avg_sq()});
      } else if (const auto* adamw = dynamic_cast<const torch::optim::AdamWParamState*>(state)) {
        tensors.insert(tensors.end(), {adamw->exp_avg(), adamw->exp_avg_sq()});
      } else if (const auto* sgd = dynamic_cast<const torch::optim::SGDParamState*>(state)) {
        tensors.push_back(sgd->momentum_buffer());
      }
    }
    return tensors;
  };
  return subject;
}

/// The same for a loop with a loss scale, which must outlive the result too. Under misstep the scale may be changed.
inline Subject subject_of(const torch::nn::Module& module, const torch::optim::Optimizer& optimizer,
                          double& loss_scale) {
  Subject subject = subject_of(module, optimizer);
  subject.loss_scale = at::from_blob(&loss_scale, {}, at::kDouble);
  return subject;
}

}  // namespace misstep::probe

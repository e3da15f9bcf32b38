#pragma once

#include <ATen/core/Tensor.h>

#include <functional>
#include <string>
#include <vector>

#include "trainer/data.h"

namespace misstep {

class ForwardPass;

struct Parameter {
  std::string name;
  at::Tensor tensor;  ///< An fp32 leaf. The trainer moves its storage into the flat buffer.
  double lr_factor = 1;
  double weight_decay_factor = 1;
};

struct Buffer {
  std::string name;
  at::Tensor tensor;
};

/// All that the trainer knows of a model. `model_of` in trainer/module.h makes one from a torch::nn::Module.
struct Model {
  std::vector<Parameter> parameters;
  std::vector<Buffer> buffers;
  /// The batch's mean loss over its units.
  std::function<at::Tensor(const Batch&, ForwardPass&)> loss;
  /// Forgets state that a forward pass left in the model, such as a spiking neuron's charge. Optional.
  std::function<void()> reset;
  /// A sample's output depends on the rest of its batch, as under BatchNorm, so a batch must not be split.
  bool mixes_samples = false;
  /// Called with false before an evaluation, and with true after it. Optional if no layer depends on the mode.
  std::function<void(bool)> set_training;
};

}  // namespace misstep

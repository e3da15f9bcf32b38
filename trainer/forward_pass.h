#pragma once

#include <ATen/core/Tensor.h>

#include <functional>
#include <string_view>

#include "trainer/observer.h"
#include "trainer/policy.h"
#include "trainer/state/buffer_snapshot.h"

namespace misstep {

/// Runs operations in the given precision while it lives. Under fp32 it turns an outer autocast off.
class Autocast {
 public:
  /// `cache_weights` keeps each weight's cast for the scope's length.
  Autocast(at::DeviceType device, Precision precision, bool cache_weights = true);
  ~Autocast();
  Autocast(const Autocast&) = delete;
  Autocast& operator=(const Autocast&) = delete;

 private:
  at::DeviceType device_;
  bool was_enabled_;
  bool was_caching_;
  at::ScalarType previous_type_;
};

/// What a model may ask of the trainer while it computes its loss. Using it is optional.
class ForwardPass {
 public:
  using Block = std::function<at::Tensor(const at::Tensor&)>;

  /// `buffers` is scratch space, needed only under activation checkpointing.
  ForwardPass(const Policy& policy, Observer& observer, BufferSnapshot* buffers = nullptr)
      : policy_(policy), observer_(observer), buffers_(buffers) {}

  /// Names a module's output for observers.
  at::Tensor output(std::string_view module, at::Tensor tensor) {
    return observer_.on_output(module, std::move(tensor));
  }

  /// Returns `block(input)`. Under activation checkpointing the block keeps none of its activations and runs again in
  /// the backward pass, so it must capture its locals by value, and no activation that needs a gradient.
  at::Tensor checkpoint(Block block, const at::Tensor& input);

 private:
  const Policy& policy_;
  Observer& observer_;
  BufferSnapshot* buffers_;
};

}  // namespace misstep

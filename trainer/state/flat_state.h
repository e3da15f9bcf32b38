#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <span>
#include <vector>

#include "trainer/kernels/kernels.h"
#include "trainer/model.h"
#include "trainer/policy.h"

namespace misstep {

inline std::span<float> floats_of(const at::Tensor& flat) {
  return {flat.data_ptr<float>(), static_cast<std::size_t>(flat.numel())};
}

/// Parameters, accumulated gradients and optimizer state, each in one contiguous buffer with one layout.
///
/// A parameter's `.grad` holds only the backward pass in flight. The window's sum is in `gradients`, which
/// between windows holds zeros or, with `TrainerOptions::fused_accumulation`, the last window's sum.
class FlatState {
 public:
  /// Moves the parameters' storage into `weights`.
  FlatState(const std::vector<Parameter>& parameters, const Policy& policy);

  at::Tensor weights;
  at::Tensor gradients;
  at::Tensor first_moment;   ///< Undefined for SGD without momentum.
  at::Tensor second_moment;  ///< Undefined for SGD.
  at::Tensor ema;            ///< Undefined without an EMA.

  /// Where a parameter starts. The index after the last gives the buffers' length.
  [[nodiscard]] std::int64_t offset(std::size_t parameter) const { return offsets_[parameter]; }
  /// One of the buffers as a tensor for each parameter, or none if the buffer is undefined.
  [[nodiscard]] std::vector<at::Tensor> views(const at::Tensor& buffer) const;
  /// The arguments of the update kernel, valid until the next call.
  kernels::Update update(double lr, std::int64_t step);

 private:
  const std::vector<Parameter>& parameters_;
  const Policy& policy_;
  std::vector<std::int64_t> offsets_;
  std::vector<kernels::Group> groups_;
};

}  // namespace misstep

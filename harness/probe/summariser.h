#pragma once

#include <ATen/core/Tensor.h>

#include <cstddef>
#include <memory>
#include <span>
#include <vector>

#include "harness/history/events.h"
#include "trainer/kernels/kernels.h"

namespace misstep::probe {

/// Where each of a list of tensors starts, for the sketch's signs, which must be the same wherever a tensor is read.
std::vector<std::size_t> positions_of(std::span<const at::Tensor> tensors);

/// Adds tensors up, on their device, into one summary.
class Summariser {
 public:
  explicit Summariser(at::Device device);

  /// An undefined tensor counts as zeros.
  void add(const at::Tensor& tensor, std::size_t position);
  [[nodiscard]] bool empty() const { return empty_; }
  /// Waits for the device, and starts afresh.
  history::Summary take();

  history::Summary of(std::span<const at::Tensor> tensors);

 private:
  std::unique_ptr<kernels::Kernels> kernels_;
  at::Tensor sum_;
  at::Tensor scratch_;
  bool empty_ = true;
};

}  // namespace misstep::probe

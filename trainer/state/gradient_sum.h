#pragma once

#include <ATen/core/Tensor.h>

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "trainer/kernels/kernels.h"
#include "trainer/state/flat_state.h"

namespace misstep {

/// Adds each parameter's gradients up in the flat buffer.
///
/// Once fused, it measures each sum as it writes it, and nothing is zeroed: what an update has used stays in the
/// buffer, stale, until the next window's first gradient replaces it.
class GradientSum {
 public:
  explicit GradientSum(const FlatState& flat);

  void fuse();
  [[nodiscard]] bool is_fused() const { return kernels_ != nullptr; }

  void add(std::size_t parameter, const at::Tensor& gradient);
  void clear();
  /// Zeroes the stale sums of these parameters, for a reader of the buffer itself.
  void settle(std::size_t first, std::size_t end);
  /// For a write that autograd's version counter may not show, such as a collective's.
  void note_edit() { edited_ = true; }

  /// For each parameter. An undefined one stands for zeros.
  [[nodiscard]] std::vector<at::Tensor> tensors() const;
  /// On the device. They add up to the settled buffer's stats. None if something else has written to it.
  [[nodiscard]] std::optional<std::span<const kernels::GradientStats>> measured_parts() const;

 private:
  [[nodiscard]] kernels::GradientStats* parts_of(std::size_t parameter) const;

  const FlatState& flat_;
  std::vector<at::Tensor> shared_views_;
  /// With a version counter of their own, so that the buffer's counts the writes of others.
  std::vector<at::Tensor> own_views_;
  std::vector<bool> stale_;
  std::unique_ptr<kernels::FusedKernels> kernels_;
  at::Tensor parts_;
  std::vector<std::int64_t> first_parts_;
  std::int64_t version_ = 0;
  bool edited_ = false;
};

}  // namespace misstep

#include "harness/probe/summariser.h"

#include <ATen/core/grad_mode.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/zeros.h>

#include <algorithm>
#include <cinttypes>
#include <cmath>
#include <cstdio>

#include "trainer/distributed/backend.h"

namespace misstep::probe {

std::vector<std::size_t> positions_of(std::span<const at::Tensor> tensors) {
  constexpr std::size_t kRow = kernels::kSketchSize;
  std::vector<std::size_t> positions{0};
  for (const at::Tensor& tensor : tensors) {
    const auto length = static_cast<std::size_t>(tensor.defined() ? tensor.numel() : 0);
    positions.push_back(positions.back() + (length + kRow - 1) / kRow * kRow);
  }
  return positions;
}

Summariser::Summariser(at::Device device)
    : kernels_(kernels_for(device)),
      sum_(at::zeros({sizeof(kernels::Summary)}, at::device(device).dtype(at::kByte))),
      scratch_(at::empty({0}, sum_.options())) {}

void Summariser::add(const at::Tensor& tensor, std::size_t position) {
  empty_ = false;
  if (!tensor.defined()) return;
  const at::NoGradGuard no_graph;
  const at::Tensor values =
      (tensor.is_sparse() ? tensor.to_dense() : tensor).to(sum_.device(), at::kFloat).contiguous();
  const auto count = static_cast<std::size_t>(values.numel());
  const auto needed = static_cast<std::int64_t>(kernels_->scratch_bytes(count));
  if (scratch_.numel() < needed) scratch_ = at::empty({needed}, sum_.options());
  kernels_->summarise({values.const_data_ptr<float>(), count}, position, scratch_.data_ptr(),
                      static_cast<kernels::Summary*>(sum_.data_ptr()));
}

history::Summary Summariser::take() {
  const kernels::Summary sum = *static_cast<const kernels::Summary*>(sum_.cpu().const_data_ptr());
  sum_.zero_();
  empty_ = true;
  char digest[17];
  std::snprintf(digest, sizeof digest, "%016" PRIx64, sum.digest);
  history::Summary summary{.norm = std::sqrt(sum.sum_squares), .nonfinite = sum.nonfinite, .digest = digest};
  if (summary.finite()) std::ranges::copy(sum.sketch, summary.sketch.begin());
  return summary;
}

history::Summary Summariser::of(std::span<const at::Tensor> tensors) {
  const std::vector<std::size_t> positions = positions_of(tensors);
  for (std::size_t i = 0; i < tensors.size(); ++i) add(tensors[i], positions[i]);
  return take();
}

}  // namespace misstep::probe

#include "trainer/state/gradient_sum.h"

#include <ATen/ops/zeros.h>

#include "trainer/distributed/backend.h"

namespace misstep {
namespace {

/// With the weights and two moments, larger gradients no longer fit a last-level cache of 32 MiB.
constexpr std::size_t kMostCachedBytes = 8 << 20;

bool is_plain_floats(const at::Tensor& tensor) {
  return tensor.layout() == at::kStrided && tensor.scalar_type() == at::kFloat && tensor.is_contiguous() &&
         !tensor.is_neg() && !tensor._is_zerotensor();
}

}  // namespace

GradientSum::GradientSum(const FlatState& flat)
    : flat_(flat),
      shared_views_(flat.views(flat.gradients)),
      own_views_(flat.views(flat.gradients.variable_data())),
      stale_(own_views_.size(), false) {}

void GradientSum::fuse() {
  if (is_fused()) return;
  auto kernels = kernels_for(flat_.gradients.device());
  first_parts_ = {0};
  for (const at::Tensor& sum : own_views_) {
    first_parts_.push_back(first_parts_.back() + static_cast<std::int64_t>(kernels->part_count(sum.numel())));
  }
  parts_ = at::zeros({first_parts_.back(), sizeof(kernels::GradientStats)}, flat_.gradients.options().dtype(at::kByte));
  kernels_ = std::move(kernels);
  clear();
}

void GradientSum::add(std::size_t parameter, const at::Tensor& gradient) {
  const at::Tensor& sum = own_views_[parameter];
  if (!is_fused() || !is_plain_floats(gradient)) {
    settle(parameter, parameter + 1);
    sum.add_(gradient);
    return note_edit();
  }
  using kernels::Store;
  const Store first = flat_.gradients.nbytes() > kMostCachedBytes ? Store::replace_uncached : Store::replace;
  const Store store = stale_[parameter] ? first : Store::add;
  kernels_->accumulate({gradient.const_data_ptr<float>(), static_cast<std::size_t>(sum.numel())}, store,
                       sum.data_ptr<float>(), parts_of(parameter));
  stale_[parameter] = false;
}

void GradientSum::clear() {
  stale_.assign(stale_.size(), true);
  if (!is_fused()) return settle(0, stale_.size());
  version_ = flat_.gradients._version();
  edited_ = false;
}

void GradientSum::settle(std::size_t first, std::size_t end) {
  for (std::size_t i = first; i < end; ++i) {
    if (!stale_[i]) continue;
    own_views_[i].zero_();
    if (is_fused()) parts_.slice(0, first_parts_[i], first_parts_[i + 1]).zero_();
    stale_[i] = false;
  }
}

std::vector<at::Tensor> GradientSum::tensors() const {
  std::vector<at::Tensor> sums = shared_views_;
  for (std::size_t i = 0; i < sums.size(); ++i) {
    if (stale_[i]) sums[i].reset();
  }
  return sums;
}

std::optional<std::span<const kernels::GradientStats>> GradientSum::measured_parts() const {
  if (!is_fused() || edited_ || flat_.gradients._version() != version_) return std::nullopt;
  return std::span(parts_of(0), static_cast<std::size_t>(first_parts_.back()));
}

kernels::GradientStats* GradientSum::parts_of(std::size_t parameter) const {
  return static_cast<kernels::GradientStats*>(parts_.data_ptr()) + first_parts_[parameter];
}

}  // namespace misstep

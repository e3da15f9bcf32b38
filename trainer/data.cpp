#include "trainer/data.h"

#include <ATen/ops/tensor.h>

#include <algorithm>
#include <numeric>
#include <stdexcept>
#include <utility>

namespace misstep {

std::int64_t Batch::units() const {
  return sample_units.empty() ? samples() : std::reduce(sample_units.begin(), sample_units.end());
}

Batch Batch::slice(std::int64_t first, std::int64_t count) const {
  Batch part;
  for (const at::Tensor& tensor : tensors) part.tensors.push_back(tensor.narrow(0, first, count));
  if (!sample_units.empty()) {
    part.sample_units.assign(sample_units.begin() + first, sample_units.begin() + first + count);
  }
  return part;
}

Batch Batch::clone() const {
  Batch copy = *this;
  for (at::Tensor& tensor : copy.tensors) tensor = tensor.detach().clone();
  return copy;
}

Batch Batch::to(at::Device device) const {
  Batch moved = *this;
  for (at::Tensor& tensor : moved.tensors) tensor = tensor.to(device, /*non_blocking=*/!device.is_cpu());
  return moved;
}

TensorData::TensorData(Batch all) : all_(std::move(all)) {
  const auto has_every_row = [&](const at::Tensor& tensor) { return tensor.dim() > 0 && tensor.size(0) == size(); };
  if (all_.tensors.empty() || !std::ranges::all_of(all_.tensors, has_every_row) ||
      (!all_.sample_units.empty() && std::ssize(all_.sample_units) != size())) {
    throw std::invalid_argument("TensorData needs tensors and unit counts with one row per sample");
  }
}

double TensorData::typical_units() const {
  return std::max(1.0, static_cast<double>(all_.units()) / static_cast<double>(size()));
}

std::optional<Batch> TensorData::fetch(const BatchRequest& request) {
  const at::Tensor rows = at::tensor(at::IntArrayRef(request.samples.data(), request.samples.size()));
  Batch batch;
  for (const at::Tensor& tensor : all_.tensors) {
    batch.tensors.push_back(tensor.index_select(0, rows.to(tensor.device(), /*non_blocking=*/true)));
  }
  if (!all_.sample_units.empty()) {
    for (const std::int64_t sample : request.samples) batch.sample_units.push_back(all_.sample_units[sample]);
  }
  return batch;
}

}  // namespace misstep

#include "harness/worker/workloads/task_data.h"

#include <ATen/ops/from_blob.h>
#include <c10/core/impl/alloc_cpu.h>

#include <algorithm>

namespace misstep::workloads {
namespace {

/// Enough for the validation loss to fall as the model learns, and few enough to cost a run little.
constexpr std::int64_t kMostUnaskedSamples = 32;

/// One row for each sample. The memory is aligned as LibTorch's own is, because MKL's results depend on alignment.
template <typename Part>
at::Tensor rows(std::span<const Sample> samples, const Part& part_of) {
  using Element = std::remove_const_t<typename decltype(part_of(samples[0]))::element_type>;
  const std::size_t width = part_of(samples[0]).size();
  auto* data =
      static_cast<Element*>(c10::alloc_cpu(std::max<std::size_t>(1, samples.size() * width) * sizeof(Element)));
  for (std::size_t row = 0; row < samples.size(); ++row) std::ranges::copy(part_of(samples[row]), data + row * width);
  return at::from_blob(data, {std::ssize(samples), static_cast<std::int64_t>(width)}, c10::free_cpu,
                       at::dtype<Element>());
}

}  // namespace

Batch collate(const Task& task, std::span<const Sample> samples) {
  Batch batch{{rows(samples, [](const Sample& sample) { return std::span(sample.inputs); }),
               rows(samples, [](const Sample& sample) { return std::span(&sample.length, 1); }),
               rows(samples, [](const Sample& sample) { return std::span(sample.labels); }),
               rows(samples, [](const Sample& sample) { return std::span(sample.targets); })}};
  for (const Sample& sample : samples) batch.sample_units.push_back(task.units(sample));
  return batch;
}

std::vector<Sample> TaskData::draw(const BatchRequest& request) const {
  std::vector<Sample> samples;
  samples.reserve(request.samples.size());
  for (const std::int64_t index : request.samples) samples.push_back(task_.training(index));
  return samples;
}

ValidationData::ValidationData(const Task& task, const Workload& workload)
    : task_(task),
      samples_(task.held_out_samples > 0 ? task.held_out_samples : std::min(workload.samples, kMostUnaskedSamples)) {}

std::optional<Batch> ValidationData::fetch(const BatchRequest& request) {
  std::vector<Sample> samples;
  samples.reserve(request.samples.size());
  for (const std::int64_t index : request.samples) samples.push_back(task_.held_out(index));
  return collate(task_, samples);
}

}  // namespace misstep::workloads

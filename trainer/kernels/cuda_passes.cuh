#pragma once

// The passes of `Kernels`, each queued on `stream`.

#include <cuda_runtime.h>

#include "trainer/kernels/kernels.h"

namespace misstep::kernels::cuda {

std::size_t scratch_bytes(std::size_t count);

void measure(std::span<const float> values, void* scratch, GradientStats* stats, cudaStream_t stream);

std::size_t part_count(std::size_t count);

void accumulate(std::span<const float> gradient, Store store, float* sum, GradientStats* parts, cudaStream_t stream);

void add_up(std::span<const GradientStats> parts, GradientStats* stats, cudaStream_t stream);

void summarise(std::span<const float> values, std::size_t position, void* scratch, Summary* summary,
               cudaStream_t stream);

void clear_if_nonfinite(std::span<float> gradients, const GradientStats* stats, cudaStream_t stream);

void update(const Update& update, const Decision* decision, cudaStream_t stream);

}  // namespace misstep::kernels::cuda

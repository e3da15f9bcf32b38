#pragma once

#include <c10/core/Device.h>

#include <cstddef>
#include <functional>
#include <memory>
#include <vector>

#include "trainer/kernels/coefficients.h"
#include "trainer/kernels/kernels.h"

namespace misstep::benchmarks {

/// What the update benchmark needs of the place where it runs.
struct UpdateDevice {
  c10::Device device;
  int threads;
  std::unique_ptr<kernels::Kernels> kernels;
  std::function<void()> synchronise;
  /// Ways to read AdamW's four buffers and write three, with next to no arithmetic. The fastest one is the baseline.
  std::vector<std::function<void(const kernels::Buffers&, std::size_t count)>> bare_passes;
};

UpdateDevice cpu_update_device(int threads);

/// Throws if the build or the machine has no CUDA.
UpdateDevice cuda_update_device();

}  // namespace misstep::benchmarks

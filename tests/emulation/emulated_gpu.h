#pragma once

// The project's CUDA kernels, run on the host. This is no GPU: it shows a kernel's logic, barriers, bounds and
// alignment, and nothing of warps, memory order or speed. One thread at a time may use it.

#include <memory>

#include "trainer/kernels/kernels.h"

namespace misstep::emulation {

/// Their launches wait in a stream, and run only in `wait`.
[[gnu::visibility("default")]] std::unique_ptr<kernels::FusedKernels> queued_kernels();
[[gnu::visibility("default")]] void wait();

/// Each has finished when its launch returns, as under CUDA_LAUNCH_BLOCKING.
[[gnu::visibility("default")]] std::unique_ptr<kernels::FusedKernels> blocking_kernels();

}  // namespace misstep::emulation

#pragma once

// What depends on whether LibTorch has CUDA. The build picks cuda_backend.cpp or no_cuda_backend.cpp.

#include <c10/core/Device.h>
#include <c10/util/intrusive_ptr.h>

#include <chrono>
#include <memory>

#include "trainer/kernels/kernels.h"

namespace c10d {
class Backend;
class Store;
}  // namespace c10d

namespace misstep {

/// 0 without a GPU, a driver or a CUDA build.
int cuda_device_count();

/// Whether this build has CUDA at all.
bool built_with_cuda();

/// Kernels that launch on the device's current stream.
std::unique_ptr<kernels::FusedKernels> kernels_on_cuda(c10::Device device);

/// On the current GPU.
c10::intrusive_ptr<c10d::Backend> nccl_backend(const c10::intrusive_ptr<c10d::Store>& store, int rank, int size,
                                               std::chrono::milliseconds timeout);

/// The kernels for any device, on as many threads as LibTorch uses.
std::unique_ptr<kernels::FusedKernels> kernels_for(c10::Device device);

/// Gives `kernels_for` those of the device that an extension has added to LibTorch as PrivateUse1.
using KernelFactory = std::unique_ptr<kernels::FusedKernels> (*)();
void set_extension_kernels(KernelFactory factory);

}  // namespace misstep

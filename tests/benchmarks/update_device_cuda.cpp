#include <c10/cuda/CUDAFunctions.h>
#include <c10/cuda/CUDAStream.h>

#include <stdexcept>

#include "tests/benchmarks/bare_pass_cuda.h"
#include "tests/benchmarks/update_device.h"

namespace misstep::benchmarks {
namespace {

void* current_stream() { return c10::cuda::getCurrentCUDAStream().stream(); }

}  // namespace

UpdateDevice cuda_update_device() {
  if (c10::cuda::device_count() == 0) throw std::runtime_error("--device cuda found no GPU");
  UpdateDevice device{c10::kCUDA, 1, kernels::cuda_kernels(current_stream), c10::cuda::device_synchronize};
  device.bare_passes.emplace_back(
      [](const kernels::Buffers& buffers, std::size_t count) { launch_bare_pass(buffers, count, current_stream()); });
  return device;
}

}  // namespace misstep::benchmarks

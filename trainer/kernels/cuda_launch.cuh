#pragma once

#include <cuda_runtime.h>

#include <climits>
#include <cstddef>
#include <stdexcept>
#include <string>

#include "trainer/kernels/host_device.h"

namespace misstep::kernels::cuda {

inline constexpr unsigned kBlockThreads = 256;

struct Grid {
  std::size_t blocks;
  unsigned threads;
  cudaStream_t stream;
};

MISSTEP_INLINE constexpr std::size_t divide_up(std::size_t count, std::size_t unit) {
  return (count + unit - 1) / unit;
}

__device__ inline std::size_t thread_in_grid() {
  return static_cast<std::size_t>(blockIdx.x) * blockDim.x + threadIdx.x;
}

__device__ inline std::size_t threads_in_grid() { return static_cast<std::size_t>(gridDim.x) * blockDim.x; }

/// Does nothing for an empty grid, which CUDA would reject. Throws if the launch fails.
template <class... Parameters, class... Arguments>
void launch(const char* name, void (*kernel)(Parameters...), const Grid& grid, const Arguments&... arguments) {
  if (grid.blocks == 0) return;
  cudaError_t error = cudaErrorInvalidConfiguration;
  if (grid.blocks <= INT_MAX) {
    // A function and not <<<>>>, so that the tests can compile these files with a C++ compiler too.
    cudaLaunchConfig_t config{};
    config.gridDim = dim3(static_cast<unsigned>(grid.blocks));
    config.blockDim = dim3(grid.threads);
    config.stream = grid.stream;
    error = cudaLaunchKernelEx(&config, kernel, arguments...);
  }
  if (error != cudaSuccess) {
    throw std::runtime_error(std::string("cannot launch the CUDA kernel '") + name + "': " + cudaGetErrorString(error));
  }
}

}  // namespace misstep::kernels::cuda

#include <cuda_runtime.h>

#include <vector>

#include "tests/emulation/block.h"
#include "tests/emulation/emulated_gpu.h"

struct CUstream_st {
  struct Launch {
    cudaLaunchConfig_t config;
    std::function<void()> thread;
  };

  void drain() {
    for (const Launch& launch : std::exchange(launches, {})) {
      gridDim = launch.config.gridDim;
      blockDim = launch.config.blockDim;
      // CUDA promises no order, so every other launch takes the blocks backwards, and every other block its threads.
      backwards = !backwards;
      for (unsigned turn = 0; turn < gridDim.x; ++turn) {
        blockIdx = backwards ? gridDim.x - 1 - turn : turn;
        misstep::emulation::run_block(launch.thread, backwards != (turn % 2 == 1));
      }
    }
  }

  bool blocking = false;
  bool backwards = false;
  std::vector<Launch> launches;
};

namespace misstep::emulation {
namespace {

CUstream_st queued_stream;
CUstream_st blocking_stream{.blocking = true};

}  // namespace

cudaError_t enqueue(const cudaLaunchConfig_t& config, std::function<void()> thread) {
  if (config.gridDim.x == 0 || config.blockDim.x == 0 || config.blockDim.x > kMostBlockThreads) {
    return cudaErrorInvalidConfiguration;
  }
  // Nobody waits for the default stream, so what is launched there never shows.
  if (config.stream == nullptr) return cudaSuccess;
  config.stream->launches.push_back({config, std::move(thread)});
  if (config.stream->blocking) config.stream->drain();
  return cudaSuccess;
}

std::unique_ptr<kernels::FusedKernels> queued_kernels() {
  return kernels::cuda_kernels([]() -> void* { return &queued_stream; });
}

void wait() { queued_stream.drain(); }

std::unique_ptr<kernels::FusedKernels> blocking_kernels() {
  return kernels::cuda_kernels([]() -> void* { return &blocking_stream; });
}

}  // namespace misstep::emulation

#include <cuda_runtime_api.h>

#include <stdexcept>

#include "tests/trainer/kernels/gpu.h"

namespace misstep::kernels::testing::gpu {
namespace {

void check(cudaError_t error) {
  if (error != cudaSuccess) throw std::runtime_error(cudaGetErrorString(error));
}

/// Independent of the default stream, so that `wait` misses any kernel that is launched in the wrong place.
void* test_stream() {
  static void* const stream = [] {
    cudaStream_t created = nullptr;
    check(cudaStreamCreateWithFlags(&created, cudaStreamNonBlocking));
    return created;
  }();
  return stream;
}

void wait() { check(cudaStreamSynchronize(static_cast<cudaStream_t>(test_stream()))); }

void* allocate(std::size_t bytes) {
  void* pointer = nullptr;
  check(cudaMalloc(&pointer, bytes));
  return pointer;
}

void copy(void* to, const void* from, std::size_t bytes) {
  check(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, static_cast<cudaStream_t>(test_stream())));
  wait();
}

}  // namespace

bool is_available() {
  int count = 0;
  return cudaGetDeviceCount(&count) == cudaSuccess && count > 0;
}

std::unique_ptr<Runner> make_runner() {
  return std::make_unique<Runner>(cuda_kernels(test_stream),
                                  Device{allocate, [](void* pointer) { cudaFree(pointer); }, copy, wait});
}

}  // namespace misstep::kernels::testing::gpu

#include <cuda_runtime_api.h>

#include <algorithm>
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

class ManagedMemory final : public std::pmr::memory_resource {
  void* do_allocate(std::size_t bytes, std::size_t /*alignment*/) override {
    void* pointer = nullptr;
    check(cudaMallocManaged(&pointer, std::max<std::size_t>(bytes, 1), cudaMemAttachGlobal));
    return pointer;
  }
  void do_deallocate(void* pointer, std::size_t /*bytes*/, std::size_t /*alignment*/) override { cudaFree(pointer); }
  [[nodiscard]] bool do_is_equal(const memory_resource& other) const noexcept override { return this == &other; }
};

}  // namespace

std::optional<std::string> why_unavailable() {
  int count = 0;
  const cudaError_t error = cudaGetDeviceCount(&count);
  if (error != cudaSuccess) return std::string("no GPU: ") + cudaGetErrorString(error);
  if (count == 0) return "no GPU";
  return std::nullopt;
}

std::unique_ptr<Kernels> make_kernels() { return cuda_kernels(test_stream); }

std::pmr::memory_resource* memory() {
  static ManagedMemory managed;
  return &managed;
}

void wait() { check(cudaStreamSynchronize(static_cast<cudaStream_t>(test_stream()))); }

}  // namespace misstep::kernels::testing::gpu

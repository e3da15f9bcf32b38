#include "tests/benchmarks/bare_pass_cuda.h"
#include "trainer/kernels/cuda_launch.cuh"
#include "trainer/kernels/cuda_quad.cuh"

namespace misstep::benchmarks {
namespace {

using kernels::cuda::FourLanes;
using kernels::cuda::kBlockThreads;
using kernels::cuda::kQuadSize;
using kernels::cuda::Quad;

__global__ void touch(kernels::Buffers buffers, std::size_t count) {
  const std::size_t index = kernels::cuda::thread_in_grid() * kQuadSize;
  if (index >= count) return;
  const Quad zero = FourLanes::splat(0);
  // This leaves the values alone, but the compiler cannot know that the gradient is finite.
  const Quad nothing = FourLanes::load(buffers.gradients + index) * zero;
  const Quad weight = FourLanes::load(buffers.weights + index);
  const Quad first_moment = FourLanes::load(buffers.first_moment + index);
  const Quad second_moment = FourLanes::load(buffers.second_moment + index);
  FourLanes::store(buffers.weights + index, weight + nothing);
  FourLanes::store(buffers.first_moment + index, first_moment + nothing);
  FourLanes::store(buffers.second_moment + index, second_moment + nothing);
}

}  // namespace

void launch_bare_pass(const kernels::Buffers& buffers, std::size_t count, void* stream) {
  const std::size_t blocks = kernels::cuda::divide_up(count, kBlockThreads * kQuadSize);
  kernels::cuda::launch("bare pass", touch, {blocks, kBlockThreads, static_cast<cudaStream_t>(stream)}, buffers, count);
}

}  // namespace misstep::benchmarks

#include "tests/benchmarks/update_device.h"
#include "trainer/kernels/prefetch.h"
#include "trainer/kernels/simd_targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "tests/benchmarks/update_device_cpu.cpp"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace misstep::benchmarks::HWY_NAMESPACE {
namespace {

namespace hn = hwy::HWY_NAMESPACE;
using kernels::kLineSize;

template <bool kPrefetch>
void touch_lines(const kernels::Buffers buffers, std::size_t begin, std::size_t end) {
  constexpr hn::ScalableTag<float> kFloats;
  constexpr std::size_t kPrefetchDistance = 128;
  const auto zero = hn::Zero(kFloats);
  for (std::size_t line = begin; line < end; line += kLineSize) {
    if constexpr (kPrefetch) {
      kernels::prefetch<kLineSize>(buffers.weights + line, kPrefetchDistance);
      kernels::prefetch<kLineSize>(buffers.gradients + line, kPrefetchDistance);
      kernels::prefetch<kLineSize>(buffers.first_moment + line, kPrefetchDistance);
      kernels::prefetch<kLineSize>(buffers.second_moment + line, kPrefetchDistance);
    }
#pragma GCC unroll 4
    for (std::size_t lane = 0; lane < kLineSize; lane += hn::MaxLanes(kFloats)) {
      const std::size_t index = line + lane;
      // This leaves the values alone, but the compiler cannot know that the gradient is finite.
      const auto nothing = hn::Load(kFloats, buffers.gradients + index) * zero;
      const auto weight = hn::Load(kFloats, buffers.weights + index);
      const auto first_moment = hn::Load(kFloats, buffers.first_moment + index);
      const auto second_moment = hn::Load(kFloats, buffers.second_moment + index);
      hn::Store(weight + nothing, kFloats, buffers.weights + index);
      hn::Store(first_moment + nothing, kFloats, buffers.first_moment + index);
      hn::Store(second_moment + nothing, kFloats, buffers.second_moment + index);
    }
  }
}

void touch(const kernels::Buffers& buffers, std::size_t begin, std::size_t end, bool prefetch) {
  prefetch ? touch_lines<true>(buffers, begin, end) : touch_lines<false>(buffers, begin, end);
}

}  // namespace
}  // namespace misstep::benchmarks::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace misstep::benchmarks {
namespace {

HWY_EXPORT(touch);

/// The buffers are aligned to a cache line, and hold whole lines.
void bare_pass(const kernels::Buffers& buffers, std::size_t count, int threads, bool prefetch) {
  const std::size_t lines = count / kernels::kLineSize;
#pragma omp parallel for num_threads(threads) schedule(static, 1)
  for (int thread = 0; thread < threads; ++thread) {
    const std::size_t begin = lines * thread / threads * kernels::kLineSize;
    const std::size_t end = lines * (thread + 1) / threads * kernels::kLineSize;
    HWY_DYNAMIC_DISPATCH(touch)(buffers, begin, end, prefetch);
  }
}

}  // namespace

UpdateDevice cpu_update_device(int threads) {
  UpdateDevice device{c10::kCPU, threads, kernels::cpu_kernels(threads), [] {}};
  for (const bool prefetch : {false, true}) {
    device.bare_passes.emplace_back(
        [=](const kernels::Buffers& buffers, std::size_t count) { bare_pass(buffers, count, threads, prefetch); });
  }
  return device;
}

}  // namespace misstep::benchmarks
#endif

#include "trainer/kernels/prefetch.h"
#include "trainer/kernels/simd_passes.h"
#include "trainer/kernels/simd_targets.h"
#include "trainer/kernels/update_arithmetic.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "trainer/kernels/simd_update.cpp"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace misstep::kernels::simd::HWY_NAMESPACE {
namespace {

namespace hn = hwy::HWY_NAMESPACE;

constexpr std::size_t kPrefetchDistance = 128;

struct VectorLanes {
  using Tag = hn::ScalableTag<float>;
  using Value = hn::Vec<Tag>;
  static constexpr std::size_t kCount = hn::MaxLanes(Tag{});
  static HWY_INLINE Value load(const float* from) { return hn::LoadU(Tag{}, from); }
  static HWY_INLINE void store(float* to, Value value) { hn::StoreU(value, Tag{}, to); }
  static HWY_INLINE Value splat(float value) { return hn::Set(Tag{}, value); }
  static HWY_INLINE Value root(Value value) { return hn::Sqrt(value); }
};

#include "trainer/kernels/update_arithmetic-inl.h"

// The arguments are copies, so that the compiler need not reload them after every store.
template <Optimizer kOptimizer>
HWY_INLINE void update_lines(const Buffers buffers, const StepCoefficients step, const GroupCoefficients group,
                             float factor, std::size_t begin, std::size_t end) {
  constexpr bool kAdamW = kOptimizer == Optimizer::adamw;
  for (std::size_t line = begin; line < end; line += kLineSize) {
    // The square root and the division fill the processor's window, which then holds too few loads to hide memory.
    prefetch<kLineSize>(buffers.weights + line, kPrefetchDistance);
    prefetch<kLineSize>(buffers.gradients + line, kPrefetchDistance);
    if (kAdamW || buffers.first_moment != nullptr) prefetch<kLineSize>(buffers.first_moment + line, kPrefetchDistance);
    if (kAdamW) prefetch<kLineSize>(buffers.second_moment + line, kPrefetchDistance);
    if (buffers.ema != nullptr) prefetch<kLineSize>(buffers.ema + line, kPrefetchDistance);
#pragma GCC unroll 2
    for (std::size_t lane = 0; lane < kLineSize; lane += VectorLanes::kCount) {
      update_lanes<VectorLanes, kOptimizer>(buffers, step, group, factor, line + lane);
    }
  }
}

void update_whole_lines(const Buffers& buffers, const StepCoefficients& step, const GroupCoefficients& group,
                        float factor, std::size_t begin, std::size_t end) {
  if (step.optimizer == Optimizer::adamw) {
    update_lines<Optimizer::adamw>(buffers, step, group, factor, begin, end);
  } else {
    update_lines<Optimizer::sgd>(buffers, step, group, factor, begin, end);
  }
}

}  // namespace
}  // namespace misstep::kernels::simd::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace misstep::kernels::simd {

HWY_EXPORT(update_whole_lines);

void update(const Buffers& buffers, const StepCoefficients& step, const GroupCoefficients& group, float factor,
            std::size_t begin, std::size_t end) {
  std::size_t index = begin;
  if (!endangers_padding(step, factor)) {
    // A group may begin anywhere, and a vector that straddles two cache lines costs two accesses.
    for (; index < end && index % kLineSize != 0; ++index) update_element(buffers, step, group, factor, index);
    const std::size_t lines_end = end - (end - index) % kLineSize;
    HWY_DYNAMIC_DISPATCH(update_whole_lines)(buffers, step, group, factor, index, lines_end);
    index = lines_end;
  }
  for (; index < end; ++index) update_element(buffers, step, group, factor, index);
}

}  // namespace misstep::kernels::simd
#endif

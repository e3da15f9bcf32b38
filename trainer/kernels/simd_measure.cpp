#include <hwy/cache_control.h>

#include <cmath>
#include <cstdint>

#include "trainer/kernels/prefetch.h"
#include "trainer/kernels/reduction_arithmetic.h"
#include "trainer/kernels/simd_passes.h"
#include "trainer/kernels/simd_targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "trainer/kernels/simd_measure.cpp"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace misstep::kernels::simd::HWY_NAMESPACE {
namespace {

namespace hn = hwy::HWY_NAMESPACE;

/// `values` holds whole vectors.
std::int64_t count_nonfinite(std::span<const float> values) {
  constexpr hn::ScalableTag<float> kFloats;
  constexpr std::size_t kLanes = hn::MaxLanes(kFloats);
  std::size_t finite = 0;
  for (std::size_t index = 0; index < values.size(); index += kLanes) {
    finite += hn::CountTrue(kFloats, hn::IsFinite(hn::LoadU(kFloats, &values[index])));
  }
  return static_cast<std::int64_t>(values.size() - finite);
}

// Widening keeps up with memory, and leaves no overflow or underflow to handle.
GradientStats measure_block(std::span<const float> values) {
  constexpr hn::ScalableTag<double> kDoubles;
  constexpr hn::Rebind<float, decltype(kDoubles)> kNarrow;
  constexpr std::size_t kLanes = hn::MaxLanes(kDoubles);
  // Memory delivers several streams at once faster than it does one.
  constexpr std::size_t kStreams = 4;
  // Enough independent sums to hide the latency of a multiply-add.
  constexpr std::size_t kChains = 8;

  hn::Vec<decltype(kDoubles)> sums[kChains];
#pragma GCC unroll 8
  for (auto& sum : sums) sum = hn::Zero(kDoubles);
  const std::size_t stream_size = values.size() / (kStreams * kLineSize) * kLineSize;
  for (std::size_t line = 0; line < stream_size; line += kLineSize) {
#pragma GCC unroll 4
    for (std::size_t stream = 0; stream < kStreams; ++stream) {
#pragma GCC unroll 8
      for (std::size_t lane = 0; lane < kLineSize; lane += kLanes) {
        const auto wide = hn::PromoteTo(kDoubles, hn::LoadU(kNarrow, &values[stream * stream_size + line + lane]));
        auto& sum = sums[(stream * kLineSize + lane) / kLanes % kChains];
        sum = hn::MulAdd(wide, wide, sum);
      }
    }
  }
  auto total = hn::Zero(kDoubles);
#pragma GCC unroll 8
  for (const auto& sum : sums) total = total + sum;

  GradientStats stats{hn::ReduceSum(kDoubles, total), 0};
  // Only a non-finite element makes the sum so, which spares clean blocks the counting.
  if (!std::isfinite(stats.sum_squares)) stats.nonfinite = count_nonfinite(values.first(kStreams * stream_size));
  for (const float value : values.subspan(kStreams * stream_size)) add_element(stats, value);
  return stats;
}

/// `gradient` holds whole lines. Returns the sum of the squares, whose arithmetic hides behind the stores.
template <Store kStore>
double accumulate_lines(std::span<const float> gradient, float* sum) {
  constexpr hn::ScalableTag<float> kFloats;
  constexpr hn::ScalableTag<double> kDoubles;
  constexpr hn::Rebind<float, decltype(kDoubles)> kNarrow;
  constexpr std::size_t kLanes = hn::MaxLanes(kDoubles);
  constexpr std::size_t kPrefetchDistance = 256;

  hn::Vec<decltype(kDoubles)> squares[kLineSize / kLanes];
#pragma GCC unroll 8
  for (auto& square : squares) square = hn::Zero(kDoubles);
  const float* stored = kStore == Store::add ? sum : gradient.data();
  for (std::size_t line = 0; line < gradient.size(); line += kLineSize) {
    if constexpr (kStore != Store::replace_uncached) prefetch<kLineSize>(sum + line, kPrefetchDistance);
#pragma GCC unroll 4
    for (std::size_t lane = 0; lane < kLineSize; lane += hn::MaxLanes(kFloats)) {
      float* const place = sum + line + lane;
      const auto before = kStore == Store::add ? hn::LoadU(kFloats, place) : hn::Zero(kFloats);
      const auto after = before + hn::LoadU(kFloats, &gradient[line + lane]);
      kStore == Store::replace_uncached ? hn::Stream(after, kFloats, place) : hn::StoreU(after, kFloats, place);
    }
#pragma GCC unroll 8
    for (std::size_t lane = 0; lane < kLineSize; lane += kLanes) {
      const auto wide = hn::PromoteTo(kDoubles, hn::LoadU(kNarrow, stored + line + lane));
      squares[lane / kLanes] = hn::MulAdd(wide, wide, squares[lane / kLanes]);
    }
  }
  if constexpr (kStore == Store::replace_uncached) hwy::FlushStream();
  auto total = hn::Zero(kDoubles);
#pragma GCC unroll 8
  for (const auto& square : squares) total = total + square;
  return hn::ReduceSum(kDoubles, total);
}

GradientStats accumulate_block(std::span<const float> gradient, Store store, float* sum) {
  const std::span<const float> lines = gradient.first(gradient.size() / kLineSize * kLineSize);
  const bool streams =
      store == Store::replace_uncached && reinterpret_cast<std::uintptr_t>(sum) % (kLineSize * sizeof(float)) == 0;
  GradientStats stats{store == Store::add ? accumulate_lines<Store::add>(lines, sum)
                      : streams           ? accumulate_lines<Store::replace_uncached>(lines, sum)
                                          : accumulate_lines<Store::replace>(lines, sum),
                      0};
  if (!std::isfinite(stats.sum_squares)) stats.nonfinite = count_nonfinite({sum, lines.size()});
  for (std::size_t index = lines.size(); index < gradient.size(); ++index) {
    accumulate_element(stats, gradient[index], store, sum[index]);
  }
  return stats;
}

}  // namespace
}  // namespace misstep::kernels::simd::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace misstep::kernels::simd {

HWY_EXPORT(measure_block);
HWY_EXPORT(accumulate_block);

GradientStats accumulate(std::span<const float> gradient, Store store, float* sum) {
  return HWY_DYNAMIC_DISPATCH(accumulate_block)(gradient, store, sum);
}

GradientStats measure(std::span<const float> values) { return HWY_DYNAMIC_DISPATCH(measure_block)(values); }

}  // namespace misstep::kernels::simd
#endif

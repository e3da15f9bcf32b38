#include <algorithm>
#include <cfloat>
#include <cstdint>

#include "trainer/kernels/prefetch.h"
#include "trainer/kernels/reduction_arithmetic.h"
#include "trainer/kernels/simd_passes.h"
#include "trainer/kernels/simd_targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "trainer/kernels/simd_summarise.cpp"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace misstep::kernels::simd::HWY_NAMESPACE {
namespace {

namespace hn = hwy::HWY_NAMESPACE;

constexpr hn::ScalableTag<float> kFloats;
constexpr hn::ScalableTag<std::uint32_t> kWords;
constexpr hn::ScalableTag<double> kDoubles;
constexpr hn::ScalableTag<std::uint64_t> kLongs;
using Floats = hn::Vec<decltype(kFloats)>;

constexpr std::size_t kLanes = hn::MaxLanes(kFloats);
/// A row is 32 elements, one for each slot.
constexpr std::size_t kVectorsPerRow = kSketchSize / kLanes;

/// Above this sum, the squares that underflowed a float were too small to matter.
constexpr float kSmallestExactSum = 0x1p-100F;

struct alignas(64) OffsetTable {
  float signs[kTileSize];
  std::uint32_t multipliers[kTileSize];
  std::uint32_t next_multipliers[kTileSize];  ///< Shifted by one, because a widening multiply reads even lanes only.
  std::uint32_t slot_bits[kSketchSize];
};

constexpr OffsetTable kTable = [] {
  OffsetTable table{};
  for (std::size_t offset = 0; offset < kTileSize; ++offset) {
    table.signs[offset] = offset_key(offset).sign;
    table.multipliers[offset] = offset_key(offset).multiplier;
    table.next_multipliers[offset] = offset_key(offset + 1).multiplier;
  }
  for (std::size_t slot = 0; slot < kSketchSize; ++slot) table.slot_bits[slot] = 1U << slot;
  return table;
}();

struct Chain {
  Floats sketch;
  Floats squares;
  hn::Vec<decltype(kLongs)> digest;
};

HWY_INLINE void add_vector(const float* values, std::size_t offset, Chain& chain) {
  const auto value = hn::LoadU(kFloats, values);
  chain.sketch = hn::MulAdd(value, hn::Load(kFloats, &kTable.signs[offset]), chain.sketch);
  chain.squares = hn::MulAdd(value, value, chain.squares);
  const auto even = hn::BitCast(kWords, value);
  const auto odd = hn::BitCast(kWords, hn::DupOdd(value));
  chain.digest = chain.digest + hn::MulEven(even, hn::Load(kWords, &kTable.multipliers[offset])) +
                 hn::MulEven(odd, hn::Load(kWords, &kTable.next_multipliers[offset]));
}

/// Sums over some rows of one tile, before the tile's key is applied.
struct RowSums {
  Floats sketch[kVectorsPerRow];
  float sum_squares;
  std::uint64_t digest;
};

// Going down one column of vectors at a time keeps every sum in a register. Alternate rows go to separate chains, so
// that no float adds up more than 16 terms.
HWY_INLINE RowSums sum_rows(std::span<const float> rows, std::size_t offset) {
  const Chain empty{hn::Zero(kFloats), hn::Zero(kFloats), hn::Zero(kLongs)};
  RowSums sums;
  Chain total = empty;
  const float* upcoming = rows.data();
  for (std::size_t column = 0; column < kVectorsPerRow; ++column) {
    Chain first = empty;
    Chain second = empty;
    std::size_t index = column * kLanes;
    for (; index + kSketchSize < rows.size(); index += 2 * kSketchSize) {
      // The processor's own prefetcher does not follow columns.
      prefetch<2 * kLanes>(upcoming, 2 * kTileSize);
      upcoming += 2 * kLanes;
      add_vector(&rows[index], offset + index, first);
      add_vector(&rows[index + kSketchSize], offset + index + kSketchSize, second);
    }
    if (index < rows.size()) add_vector(&rows[index], offset + index, first);
    sums.sketch[column] = first.sketch + second.sketch;
    total.squares = total.squares + (first.squares + second.squares);
    total.digest = total.digest + first.digest + second.digest;
  }
  sums.sum_squares = hn::ReduceSum(kFloats, total.squares);
  sums.digest = hn::ReduceSum(kLongs, total.digest);
  return sums;
}

HWY_INLINE void add_widened(Floats terms, double* slots) {
  double* const upper = slots + kLanes / 2;
  hn::StoreU(hn::LoadU(kDoubles, slots) + hn::PromoteLowerTo(kDoubles, terms), kDoubles, slots);
  hn::StoreU(hn::LoadU(kDoubles, upper) + hn::PromoteUpperTo(kDoubles, terms), kDoubles, upper);
}

HWY_INLINE void add_to_sketch(Floats terms, std::size_t slot, const TileKey& tile, Summary& summary) {
  const auto negated = hn::TestBit(hn::Set(kWords, tile.negated_slots), hn::Load(kWords, &kTable.slot_bits[slot]));
  add_widened(hn::IfThenElse(hn::RebindMask(kFloats, negated), hn::Neg(terms), terms), &summary.sketch[slot]);
}

/// For rows whose sums do not fit a float: those with huge, tiny or non-finite elements.
HWY_NOINLINE void add_rows_in_double(std::span<const float> rows, std::size_t offset, const TileKey& tile,
                                     Summary& summary) {
  for (std::size_t index = 0; index < rows.size(); index += kLanes) {
    const auto terms = hn::LoadU(kFloats, &rows[index]) * hn::Load(kFloats, &kTable.signs[offset + index]);
    add_to_sketch(terms, index % kSketchSize, tile, summary);
  }
  const GradientStats stats = measure(rows);
  summary.sum_squares += stats.sum_squares;
  summary.nonfinite += stats.nonfinite;
}

HWY_INLINE void add_rows(std::span<const float> rows, std::size_t position, Summary& summary) {
  const std::size_t offset = position % kTileSize;
  const RowSums sums = sum_rows(rows, offset);
  // The digest tells cleared gradients, which are common, from tiny ones whose squares all underflowed.
  if (sums.sum_squares == 0 && sums.digest == 0) return;

  const TileKey tile = tile_key(position / kTileSize);
  summary.digest += sums.digest * tile.multiplier;
  if (sums.sum_squares >= kSmallestExactSum && sums.sum_squares <= FLT_MAX) {
    summary.sum_squares += sums.sum_squares;
#pragma GCC unroll 8
    for (std::size_t part = 0; part < kVectorsPerRow; ++part) {
      add_to_sketch(sums.sketch[part], part * kLanes, tile, summary);
    }
  } else {
    add_rows_in_double(rows, offset, tile, summary);
  }
}

Summary summarise_block(std::span<const float> values, std::size_t position) {
  Summary summary{};
  while (values.size() >= kSketchSize) {
    const std::size_t count = std::min(values.size() / kSketchSize * kSketchSize, kTileSize - position % kTileSize);
    add_rows(values.first(count), position, summary);
    values = values.subspan(count);
    position += count;
  }
  if (!values.empty()) {
    float padded_row[kSketchSize] = {};
    std::ranges::copy(values, padded_row);
    add_rows(padded_row, position, summary);
  }
  return summary;
}

}  // namespace
}  // namespace misstep::kernels::simd::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace misstep::kernels::simd {

HWY_EXPORT(summarise_block);

Summary summarise(std::span<const float> values, std::size_t position) {
  return HWY_DYNAMIC_DISPATCH(summarise_block)(values, position);
}

}  // namespace misstep::kernels::simd
#endif

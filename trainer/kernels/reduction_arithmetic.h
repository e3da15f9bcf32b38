#pragma once

// What one element adds to `GradientStats` and to `Summary`, shared by every back end.
//
// Positions are cut into tiles. An element's sign and its digest key are each the product of a part that depends on
// its offset in the tile and a part that depends on the tile. So no inner loop hashes: the first part is a small table
// on a CPU and a register on a GPU, and the second is applied to a whole tile's sums.

#include <cstddef>
#include <cstdint>
#include <cstring>

#include "trainer/kernels/host_device.h"
#include "trainer/kernels/kernels.h"

namespace misstep::kernels {

inline constexpr std::size_t kTileSize = 1024;

/// The output of the SplitMix64 generator at `index`.
MISSTEP_INLINE constexpr std::uint64_t random_bits(std::uint64_t index) {
  std::uint64_t bits = (index + 1) * 0x9e3779b97f4a7c15ULL;
  bits = (bits ^ (bits >> 30)) * 0xbf58476d1ce4e5b9ULL;
  bits = (bits ^ (bits >> 27)) * 0x94d049bb133111ebULL;
  return bits ^ (bits >> 31);
}

struct OffsetKey {
  float sign;
  std::uint32_t multiplier;
};

struct TileKey {
  /// A bit for each slot. With one sign for the whole tile, equal tiles would cancel in every slot at once.
  std::uint32_t negated_slots;
  std::uint64_t multiplier;
};

// Both multipliers are odd, hence invertible modulo 2^64: a change to a single element always changes the digest.
MISSTEP_INLINE constexpr OffsetKey offset_key(std::size_t offset) {
  const std::uint64_t bits = random_bits(offset);
  return {(bits >> 63) != 0 ? -1.0F : 1.0F, static_cast<std::uint32_t>(bits) | 1U};
}

MISSTEP_INLINE constexpr TileKey tile_key(std::size_t tile) {
  return {static_cast<std::uint32_t>(random_bits(kTileSize + 2 * tile)), random_bits(kTileSize + 2 * tile + 1) | 1U};
}

MISSTEP_INLINE float sketch_term(float value, std::size_t slot, const OffsetKey& offset, const TileKey& tile) {
  const float term = value * offset.sign;
  return ((tile.negated_slots >> slot) & 1U) != 0 ? -term : term;
}

/// Zero for +0, so padding adds nothing.
MISSTEP_INLINE std::uint64_t digest_term(float value, const OffsetKey& offset, const TileKey& tile) {
  std::uint32_t bits = 0;
  memcpy(&bits, &value, sizeof bits);
  return static_cast<std::uint64_t>(bits) * offset.multiplier * tile.multiplier;
}

/// A double holds the square of every float exactly, from the smallest denormal to the largest finite value.
MISSTEP_INLINE void add_element(GradientStats& stats, float value) {
  const double wide = value;
  stats.sum_squares += wide * wide;
  stats.nonfinite += is_finite(value) ? 0 : 1;
}

/// Adding to zero turns -0 into +0, so a sum has the same bits whether it was zeroed or is replaced.
MISSTEP_INLINE void accumulate_element(GradientStats& stats, float gradient, Store store, float& sum) {
  sum = (store == Store::add ? sum : 0.0F) + gradient;
  add_element(stats, sum);
}

MISSTEP_INLINE void add_stats(GradientStats& total, const GradientStats& part) {
  total.sum_squares += part.sum_squares;
  total.nonfinite += part.nonfinite;
}

MISSTEP_INLINE void add_summary(Summary& total, const Summary& part) {
  for (std::size_t slot = 0; slot < kSketchSize; ++slot) total.sketch[slot] += part.sketch[slot];
  total.sum_squares += part.sum_squares;
  total.nonfinite += part.nonfinite;
  total.digest += part.digest;
}

}  // namespace misstep::kernels

// What the Python probe keeps of a tensor, in one pass over its memory where PyTorch's operations take two.
// misstep/probe/fold.py calls it, and summaries.py has the same arithmetic in PyTorch for every other tensor.

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <numeric>

#include "trainer/kernels/prefetch.h"

#ifdef __x86_64__
#define MISSTEP_FOR_EACH_PROCESSOR [[gnu::target_clones("avx2", "default")]]
#else
#define MISSTEP_FOR_EACH_PROCESSOR
#endif

namespace {

constexpr std::size_t kWidth = 256;
/// Sums are kept in fp32 over so many elements, and then in fp64.
constexpr std::size_t kBlock = 64 * kWidth;
constexpr std::size_t kPrefetchDistance = 2 * kWidth;

struct Block {
  std::array<float, kWidth> columns{};
  std::array<float, kWidth> squares{};
  std::uint64_t words = 0;

  [[gnu::always_inline]] void add(const float* row, float factor) {
    for (std::size_t i = 0; i < kWidth; ++i) {
      columns[i] += factor * row[i];
      squares[i] += row[i] * row[i];
    }
    for (std::size_t i = 0; i < kWidth; i += 2) {
      std::uint64_t word = 0;
      std::memcpy(&word, row + i, sizeof word);
      words += word;
    }
  }
};

MISSTEP_FOR_EACH_PROCESSOR void sketch_block(const float* values, std::size_t count, const float* factors, Block& out) {
  Block block;
  const auto factor_at = [&](std::size_t start) { return factors != nullptr ? factors[start / kWidth] : 0.0F; };
  std::size_t start = 0;
  for (; start + kWidth <= count; start += kWidth) {
    misstep::kernels::prefetch<kWidth>(values + start, kPrefetchDistance);
    block.add(values + start, factor_at(start));
  }
  if (start < count) {
    std::array<float, kWidth> padded{};
    std::copy(values + start, values + count, padded.begin());
    block.add(padded.data(), factor_at(start));
  }
  out = block;
}

}  // namespace

/// Takes `values` as rows of 256, and adds each, times its factor, to `columns`. Both of those may be null. Returns the
/// sum of the squares, and adds to `words` the values taken in pairs as 64-bit integers.
extern "C" [[gnu::visibility("default")]] double misstep_fold(const float* values, std::size_t count,
                                                              const float* factors, double* columns,
                                                              std::uint64_t* words) {
  std::array<double, kWidth> squares{};
  Block block;
  for (std::size_t start = 0; start < count; start += kBlock) {
    sketch_block(values + start, std::min(kBlock, count - start),
                 factors != nullptr ? factors + start / kWidth : nullptr, block);
    for (std::size_t i = 0; i < kWidth; ++i) squares[i] += block.squares[i];
    for (std::size_t i = 0; i < kWidth && columns != nullptr; ++i) columns[i] += block.columns[i];
    *words += block.words;
  }
  return std::accumulate(squares.begin(), squares.end(), 0.0);
}

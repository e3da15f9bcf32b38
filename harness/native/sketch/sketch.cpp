// What the Python probe keeps of a tensor, in one pass over its memory where PyTorch's operations take two.
// misstep/probe/native.py calls it, and summaries.py has the same arithmetic in PyTorch for every other tensor.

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

// The digest is the sum of the 32-bit words, each times a key of its column and one of its row, modulo 2^64. So zeros
// add nothing, and a word counts differently in every place. All keys are odd, so that no bit of a word is lost.
constexpr std::uint64_t kRowMultiplier = 6364136223846793005U;  ///< Knuth's, for MMIX. A row's key is a power of it.
constexpr std::uint64_t kGoldenRatio = 0x9E3779B97F4A7C15;  ///< As a fraction of 2^64. It keys a tensor among others.
constexpr std::size_t kRowBytes = kWidth * sizeof(std::int32_t);
constexpr std::array<std::int32_t, kWidth> kColumnKeys = [] {
  std::array<std::int32_t, kWidth> keys{};
  std::uint64_t power = 1;
  for (std::int32_t& key : keys) {
    power *= kRowMultiplier;
    key = static_cast<std::int32_t>((power >> 32U) | 1U);
  }
  return keys;
}();

struct Digest {
  std::uint64_t total = 0;
  std::uint64_t row_key = 1;

  [[gnu::always_inline]] void add(const void* row) {
    std::uint64_t sum = 0;
    for (std::size_t i = 0; i < kWidth; ++i) {
      std::int32_t word = 0;
      std::memcpy(&word, static_cast<const std::byte*>(row) + (i * sizeof word), sizeof word);
      sum += static_cast<std::uint64_t>(std::int64_t{word} * kColumnKeys[i]);
    }
    total += sum * row_key;
    row_key *= kRowMultiplier;
  }
};

struct Block {
  std::array<float, kWidth> columns{};
  std::array<float, kWidth> squares{};

  [[gnu::always_inline]] void add(const float* row, float factor, Digest* digest) {
    for (std::size_t i = 0; i < kWidth; ++i) {
      columns[i] += factor * row[i];
      squares[i] += row[i] * row[i];
    }
    if (digest != nullptr) digest->add(row);
  }
};

MISSTEP_FOR_EACH_PROCESSOR std::uint64_t digest_bytes(const std::byte* bytes, std::size_t count) {
  Digest digest;
  std::size_t start = 0;
  for (; start + kRowBytes <= count; start += kRowBytes) digest.add(bytes + start);
  std::array<std::byte, kRowBytes> padded{};
  std::copy(bytes + start, bytes + count, padded.begin());
  digest.add(padded.data());
  return digest.total;
}

MISSTEP_FOR_EACH_PROCESSOR void sketch_block(const float* values, std::size_t count, const float* factors, Block& out,
                                             Digest* digest) {
  Block block;
  const auto factor_at = [&](std::size_t start) { return factors != nullptr ? factors[start / kWidth] : 0.0F; };
  std::size_t start = 0;
  for (; start + kWidth <= count; start += kWidth) {
    misstep::kernels::prefetch<kWidth>(values + start, kPrefetchDistance);
    block.add(values + start, factor_at(start), digest);
  }
  if (start < count) {
    std::array<float, kWidth> padded{};
    std::copy(values + start, values + count, padded.begin());
    block.add(padded.data(), factor_at(start), digest);
  }
  out = block;
}

}  // namespace

/// Takes `values` as rows of 256, and adds each, times its factor, to `columns`. Both of those may be null. Returns the
/// sum of the squares, and sets `words`, unless it is null, to what misstep_digest gives.
extern "C" [[gnu::visibility("default")]] double misstep_sketch(const float* values, std::size_t count,
                                                                const float* factors, double* columns,
                                                                std::uint64_t* words) {
  std::array<double, kWidth> squares{};
  Block block;
  Digest digest;
  for (std::size_t start = 0; start < count; start += kBlock) {
    sketch_block(values + start, std::min(kBlock, count - start),
                 factors != nullptr ? factors + start / kWidth : nullptr, block, words != nullptr ? &digest : nullptr);
    for (std::size_t i = 0; i < kWidth; ++i) squares[i] += block.squares[i];
    for (std::size_t i = 0; i < kWidth && columns != nullptr; ++i) columns[i] += block.columns[i];
  }
  if (words != nullptr) *words = digest.total;
  return std::accumulate(squares.begin(), squares.end(), 0.0);
}

/// Of `count` tensors in one call. The digest of each, times a key of its number, is summed. If `squares` is not null,
/// all are in fp32, and it is set to the sum of their squares.
extern "C" [[gnu::visibility("default")]] std::uint64_t misstep_digest_all(const void* const* starts,
                                                                           const std::size_t* bytes,
                                                                           const std::uint64_t* numbers,
                                                                           std::size_t count, double* squares) {
  std::uint64_t total = 0;
  for (std::size_t i = 0; i < count; ++i) {
    const auto* values = static_cast<const float*>(starts[i]);
    const std::size_t size = bytes[i] / sizeof(float);
    std::uint64_t words = 0;
    if (squares != nullptr && size >= kWidth) {
      *squares += misstep_sketch(values, size, nullptr, nullptr, &words);
    } else {
      words = digest_bytes(static_cast<const std::byte*>(starts[i]), bytes[i]);
      for (std::size_t j = 0; squares != nullptr && j < size; ++j) *squares += double{values[j]} * values[j];
    }
    total += words * kGoldenRatio * ((2 * numbers[i]) + 1);
  }
  return total;
}

/// Adds each of `count` fp32 tensors to `sum`, at its offset.
extern "C" [[gnu::visibility("default")]] void misstep_gather(const float* const* starts, const std::size_t* bytes,
                                                              const std::size_t* offsets, std::size_t count,
                                                              float* sum) {
  for (std::size_t i = 0; i < count; ++i) {
    for (std::size_t j = 0; j < bytes[i] / sizeof(float); ++j) sum[offsets[i] + j] += starts[i][j];
  }
}

/// The digest of `count` bytes, which need no alignment.
extern "C" [[gnu::visibility("default")]] std::uint64_t misstep_digest(const void* bytes, std::size_t count) {
  return digest_bytes(static_cast<const std::byte*>(bytes), count);
}

// Shares the vectorised passes among threads.

#include <algorithm>

#include "trainer/kernels/host_kernels.h"
#include "trainer/kernels/reduction_arithmetic.h"
#include "trainer/kernels/simd_passes.h"

namespace misstep::kernels {
namespace {

/// Sums are taken block by block and combined in order, so their rounding does not depend on the number of threads.
/// Less than a block of work would not pay for waking a thread.
constexpr std::size_t kBlockSize = 64 * kTileSize;

/// One parameter's gradient is often less than a block for each thread, so it is shared out in smaller pieces.
constexpr std::size_t kPartSize = 16 * kTileSize;
/// Where ATen's own `add_` starts to use threads, which the backward pass keeps awake.
constexpr std::size_t kPartsPerThread = 2;

constexpr std::size_t block_count(std::size_t count) { return (count + kBlockSize - 1) / kBlockSize; }

std::span<const float> block_of(std::span<const float> values, std::size_t block) {
  const std::size_t begin = block * kBlockSize;
  return values.subspan(begin, std::min(kBlockSize, values.size() - begin));
}

template <class Work>
void on_threads(std::size_t threads, const Work& work) {
  // Ranks are forked, and GNU OpenMP hangs in the child of a process that has entered a parallel region.
  if (threads == 1) return work(0);
#pragma omp parallel for num_threads(threads) schedule(static, 1)
  for (std::size_t thread = 0; thread < threads; ++thread) work(thread);
}

class CpuKernels final : public HostKernels {
 public:
  explicit CpuKernels(int threads) : threads_(static_cast<std::size_t>(std::max(threads, 1))) {}

  [[nodiscard]] std::size_t scratch_bytes(std::size_t count) const override {
    return std::max<std::size_t>(block_count(count), 1) * sizeof(Summary);
  }

  [[nodiscard]] std::size_t part_count(std::size_t count) const override { return (count + kPartSize - 1) / kPartSize; }

  void accumulate(std::span<const float> gradient, Store store, float* sum, GradientStats* parts) const override {
    const std::size_t count = part_count(gradient.size());
    const std::size_t threads = std::clamp<std::size_t>(count / kPartsPerThread, 1, threads_);
    on_threads(threads, [&](std::size_t thread) {
      for (std::size_t part = count * thread / threads; part < count * (thread + 1) / threads; ++part) {
        const std::size_t begin = part * kPartSize;
        const auto piece = gradient.subspan(begin, std::min(kPartSize, gradient.size() - begin));
        parts[part] = simd::accumulate(piece, store, sum + begin);
      }
    });
  }

  void measure(std::span<const float> gradients, void* scratch, GradientStats* stats) const override {
    *stats = {};
    reduce(
        gradients.size(), static_cast<GradientStats*>(scratch),
        [&](std::size_t block) { return simd::measure(block_of(gradients, block)); },
        [&](const GradientStats& part) { add_stats(*stats, part); });
  }

  void clear_if_nonfinite(std::span<float> gradients, const GradientStats* stats) const override {
    if (stats->nonfinite == 0) return;
    share(gradients.size(),
          [&](std::size_t begin, std::size_t end) { std::ranges::fill(gradients.subspan(begin, end - begin), 0.0F); });
  }

  void update(const Update& update, const Decision* decision) const override {
    const Buffers buffers = buffers_of(update);
    const Coefficients coefficients(update);
    std::size_t count = 0;
    for (const Group& group : update.groups) count = std::max(count, group.end);

    share(count, [&](std::size_t share_begin, std::size_t share_end) {
      for (const Group& group : update.groups) {
        const std::size_t begin = std::max(group.begin, share_begin);
        const std::size_t end = std::min(group.end, share_end);
        if (begin >= end) continue;
        if (decision->apply != 0) {
          simd::update(buffers, coefficients.step(), coefficients.of(group), decision->factor, begin, end);
        } else if (!buffers.keeps_gradients) {
          std::fill(buffers.gradients + begin, buffers.gradients + end, 0.0F);
        }
      }
    });
  }

  void summarise(std::span<const float> values, std::size_t position, void* scratch, Summary* summary) const override {
    reduce(
        values.size(), static_cast<Summary*>(scratch),
        [&](std::size_t block) { return simd::summarise(block_of(values, block), position + block * kBlockSize); },
        [&](const Summary& part) { add_summary(*summary, part); });
  }

 private:
  [[nodiscard]] std::size_t threads_for(std::size_t count) const {
    return std::clamp<std::size_t>(count / kBlockSize, 1, threads_);
  }

  /// Calls `work(begin, end)` once for each thread, on runs of whole blocks that cover `count` elements.
  template <class Work>
  void share(std::size_t count, const Work& work) const {
    const std::size_t threads = threads_for(count);
    const std::size_t blocks = block_count(count);
    on_threads(threads, [&](std::size_t thread) {
      work(blocks * thread / threads * kBlockSize, std::min(blocks * (thread + 1) / threads * kBlockSize, count));
    });
  }

  template <class Part, class SumBlock, class Combine>
  void reduce(std::size_t count, Part* parts, const SumBlock& sum_block, const Combine& combine) const {
    const std::size_t blocks = block_count(count);
    if (threads_for(count) == 1) {
      for (std::size_t block = 0; block < blocks; ++block) combine(sum_block(block));
      return;
    }
    share(count, [&](std::size_t begin, std::size_t end) {
      for (std::size_t block = begin / kBlockSize; block < block_count(end); ++block) parts[block] = sum_block(block);
    });
    for (std::size_t block = 0; block < blocks; ++block) combine(parts[block]);
  }

  std::size_t threads_;
};

}  // namespace

std::unique_ptr<FusedKernels> cpu_kernels(int threads) { return std::make_unique<CpuKernels>(threads); }

}  // namespace misstep::kernels

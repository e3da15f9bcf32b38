// Each reduction is two launches: blocks leave their sums in the scratch, and a second kernel adds those up. The grid
// depends on the input alone and there are no atomics, so the result is the same on every run.

#include <algorithm>
#include <cub/block/block_reduce.cuh>

#include "trainer/kernels/cuda_launch.cuh"
#include "trainer/kernels/cuda_passes.cuh"
#include "trainer/kernels/cuda_quad.cuh"
#include "trainer/kernels/reduction_arithmetic.h"

namespace misstep::kernels::cuda {
namespace {

static_assert(kBlockThreads * kQuadSize == kTileSize, "a thread keeps its offset from one tile to the next");

/// About as many blocks as the largest GPUs hold at once.
constexpr std::size_t kMaxBlocks = 1024;
constexpr std::size_t kMinTilesPerBlock = 4;

/// A `Summary` without its sketch.
struct Totals {
  GradientStats stats;
  std::uint64_t digest;
};

struct Add {
  __device__ double operator()(double left, double right) const { return left + right; }
  __device__ GradientStats operator()(GradientStats left, const GradientStats& right) const {
    add_stats(left, right);
    return left;
  }
  __device__ Totals operator()(const Totals& left, const Totals& right) const {
    return {(*this)(left.stats, right.stats), left.digest + right.digest};
  }
};

/// Every thread of the block must call this, once for each `Value`. Only thread 0 gets the sum.
template <class Value>
__device__ Value sum_over_block(Value value) {
  using Reduce = cub::BlockReduce<Value, kBlockThreads>;
  __shared__ typename Reduce::TempStorage storage;
  return Reduce(storage).Reduce(value, Add{});
}

__global__ void measure_parts(const float* values, std::size_t count, GradientStats* parts) {
  GradientStats stats{};
  for (std::size_t index = thread_in_grid() * kQuadSize; index < count; index += threads_in_grid() * kQuadSize) {
    const Quad quad = load_padded(values + index, count - index);
    for (const float value : quad.lanes) add_element(stats, value);
  }
  stats = sum_over_block(stats);
  if (threadIdx.x == 0) parts[blockIdx.x] = stats;
}

__global__ void accumulate_parts(const float* gradient, std::size_t count, Store store, float* sum,
                                 GradientStats* parts) {
  GradientStats stats{};
  for (std::size_t index = thread_in_grid() * kQuadSize; index < count; index += threads_in_grid() * kQuadSize) {
    const Quad added = load_padded(gradient + index, count - index);
    Quad total = store == Store::add ? load_padded(sum + index, count - index) : Quad{};
    for (std::size_t lane = 0; lane < kQuadSize; ++lane) {
      accumulate_element(stats, added.lanes[lane], store, total.lanes[lane]);
    }
    store_available(sum + index, count - index, total);
  }
  stats = sum_over_block(stats);
  if (threadIdx.x == 0) parts[blockIdx.x] = stats;
}

__global__ void combine_stats(const GradientStats* parts, std::size_t count, GradientStats* result) {
  GradientStats stats{};
  for (std::size_t part = threadIdx.x; part < count; part += kBlockThreads) add_stats(stats, parts[part]);
  stats = sum_over_block(stats);
  if (threadIdx.x == 0) *result = stats;
}

__global__ void summarise_parts(const float* values, std::size_t count, std::size_t start, Summary* parts) {
  const std::size_t offset = threadIdx.x * kQuadSize;
  OffsetKey keys[kQuadSize];
  for (std::size_t lane = 0; lane < kQuadSize; ++lane) keys[lane] = offset_key(offset + lane);

  double sketch[kQuadSize] = {};
  Totals totals{};
  const std::size_t end = start + count;
  for (std::size_t tile = start / kTileSize + blockIdx.x; tile * kTileSize + offset < end; tile += gridDim.x) {
    const std::size_t position = tile * kTileSize + offset;
    // `start` is a multiple of 32, so no quad straddles it.
    if (position < start) continue;
    const Quad quad = load_padded(values + (position - start), end - position);
    const TileKey key = tile_key(tile);
    for (std::size_t lane = 0; lane < kQuadSize; ++lane) {
      sketch[lane] += sketch_term(quad.lanes[lane], offset % kSketchSize + lane, keys[lane], key);
      totals.digest += digest_term(quad.lanes[lane], keys[lane], key);
      add_element(totals.stats, quad.lanes[lane]);
    }
  }

  __shared__ double by_offset[kTileSize];
  for (std::size_t lane = 0; lane < kQuadSize; ++lane) by_offset[offset + lane] = sketch[lane];
  __syncthreads();
  Summary& part = parts[blockIdx.x];
  if (threadIdx.x < kSketchSize) {
    double slot = 0;
    for (std::size_t row = 0; row < kTileSize; row += kSketchSize) slot += by_offset[row + threadIdx.x];
    part.sketch[threadIdx.x] = slot;
  }
  totals = sum_over_block(totals);
  if (threadIdx.x == 0) {
    part.sum_squares = totals.stats.sum_squares;
    part.nonfinite = totals.stats.nonfinite;
    part.digest = totals.digest;
  }
}

/// One block for each slot of the sketch, and a last one for the other fields.
__global__ void combine_summaries(const Summary* parts, std::size_t count, Summary* result) {
  if (blockIdx.x < kSketchSize) {
    double slot = 0;
    for (std::size_t part = threadIdx.x; part < count; part += kBlockThreads) slot += parts[part].sketch[blockIdx.x];
    slot = sum_over_block(slot);
    if (threadIdx.x == 0) result->sketch[blockIdx.x] += slot;
    return;
  }
  Totals totals{};
  for (std::size_t part = threadIdx.x; part < count; part += kBlockThreads) {
    totals = Add{}(totals, Totals{{parts[part].sum_squares, parts[part].nonfinite}, parts[part].digest});
  }
  totals = sum_over_block(totals);
  if (threadIdx.x == 0) {
    result->sum_squares += totals.stats.sum_squares;
    result->nonfinite += totals.stats.nonfinite;
    result->digest += totals.digest;
  }
}

}  // namespace

std::size_t part_count(std::size_t count) {
  return std::min(divide_up(count, kMinTilesPerBlock * kTileSize), kMaxBlocks);
}

std::size_t scratch_bytes(std::size_t count) { return std::max<std::size_t>(part_count(count), 1) * sizeof(Summary); }

void add_up(std::span<const GradientStats> parts, GradientStats* stats, cudaStream_t stream) {
  launch("combine stats", combine_stats, {1, kBlockThreads, stream}, parts.data(), parts.size(), stats);
}

void measure(std::span<const float> values, void* scratch, GradientStats* stats, cudaStream_t stream) {
  const std::size_t blocks = part_count(values.size());
  auto* const parts = static_cast<GradientStats*>(scratch);
  launch("measure", measure_parts, {blocks, kBlockThreads, stream}, values.data(), values.size(), parts);
  add_up({parts, blocks}, stats, stream);
}

void accumulate(std::span<const float> gradient, Store store, float* sum, GradientStats* parts, cudaStream_t stream) {
  launch("accumulate", accumulate_parts, {part_count(gradient.size()), kBlockThreads, stream}, gradient.data(),
         gradient.size(), store, sum, parts);
}

void summarise(std::span<const float> values, std::size_t position, void* scratch, Summary* summary,
               cudaStream_t stream) {
  if (values.empty()) return;
  const std::size_t blocks = part_count(values.size());
  auto* const parts = static_cast<Summary*>(scratch);
  launch("summarise", summarise_parts, {blocks, kBlockThreads, stream}, values.data(), values.size(), position, parts);
  launch("combine summaries", combine_summaries, {kSketchSize + 1, kBlockThreads, stream}, parts, blocks, summary);
}

}  // namespace misstep::kernels::cuda

#include <algorithm>

#include "trainer/kernels/cuda_launch.cuh"
#include "trainer/kernels/cuda_passes.cuh"
#include "trainer/kernels/cuda_quad.cuh"
#include "trainer/kernels/update_arithmetic.h"

namespace misstep::kernels::cuda {
namespace {

constexpr std::size_t kBlockElements = kBlockThreads * kQuadSize;

/// A group's first block starts at the multiple of this at or below its beginning, so that warps read whole lines.
constexpr std::size_t kLineElements = 32;

/// Most calls to clear find nothing to do, and should not pay for a block for every few elements.
constexpr std::size_t kMaxClearingBlocks = 1024;

struct PlacedGroup {
  std::size_t begin;
  std::size_t end;
  std::size_t first_block;
  GroupCoefficients coefficients;
};

/// The groups of one launch. They travel as a kernel argument, which needs neither device memory nor a copy.
struct GroupTable {
  static constexpr unsigned kCapacity = 120;
  PlacedGroup groups[kCapacity];
  unsigned count;
};

static_assert(sizeof(GroupTable) + sizeof(Buffers) + sizeof(StepCoefficients) + 4 * sizeof(void*) <= 4096,
              "a kernel's arguments may take 4 KiB");

MISSTEP_INLINE std::size_t first_line_of(std::size_t begin) { return begin / kLineElements * kLineElements; }

__device__ const PlacedGroup& group_of_block(const GroupTable& table) {
  unsigned low = 0;
  unsigned high = table.count;
  while (high - low > 1) {
    const unsigned middle = (low + high) / 2;
    if (table.groups[middle].first_block <= blockIdx.x) {
      low = middle;
    } else {
      high = middle;
    }
  }
  return table.groups[low];
}

// __grid_constant__ lets threads index the table where it lies, instead of each taking a copy.
__global__ void update_groups(const __grid_constant__ GroupTable table, Buffers buffers, StepCoefficients step,
                              bool aligned, const Decision* decision) {
  const PlacedGroup group = group_of_block(table);
  const std::size_t quad =
      first_line_of(group.begin) + (blockIdx.x - group.first_block) * kBlockElements + threadIdx.x * kQuadSize;
  const std::size_t begin = quad > group.begin ? quad : group.begin;
  const std::size_t end = quad + kQuadSize < group.end ? quad + kQuadSize : group.end;
  const bool whole = aligned && begin + kQuadSize == end;
  const float factor = decision->factor;

  if (decision->apply == 0) {
    if (buffers.keeps_gradients) return;
    if (whole) {
      FourLanes::store(buffers.gradients + quad, FourLanes::splat(0));
    } else {
      for (std::size_t index = begin; index < end; ++index) buffers.gradients[index] = 0;
    }
  } else if (!whole || endangers_padding(step, factor)) {
    for (std::size_t index = begin; index < end; ++index) {
      update_element(buffers, step, group.coefficients, factor, index);
    }
  } else if (step.optimizer == Optimizer::adamw) {
    portable::update_lanes<FourLanes, Optimizer::adamw>(buffers, step, group.coefficients, factor, quad);
  } else {
    portable::update_lanes<FourLanes, Optimizer::sgd>(buffers, step, group.coefficients, factor, quad);
  }
}

__global__ void clear_gradients(float* gradients, std::size_t count, const GradientStats* stats) {
  if (stats->nonfinite == 0) return;
  for (std::size_t index = thread_in_grid(); index < count; index += threads_in_grid()) gradients[index] = 0;
}

}  // namespace

void clear_if_nonfinite(std::span<float> gradients, const GradientStats* stats, cudaStream_t stream) {
  const std::size_t blocks = std::min(divide_up(gradients.size(), kBlockElements), kMaxClearingBlocks);
  launch("clear", clear_gradients, {blocks, kBlockThreads, stream}, gradients.data(), gradients.size(), stats);
}

void update(const Update& update, const Decision* decision, cudaStream_t stream) {
  const Buffers buffers = buffers_of(update);
  const Coefficients coefficients(update);
  const bool aligned = is_quad_aligned(buffers.weights) && is_quad_aligned(buffers.gradients) &&
                       is_quad_aligned(buffers.first_moment) && is_quad_aligned(buffers.second_moment) &&
                       is_quad_aligned(buffers.ema);
  GroupTable table{};
  std::size_t blocks = 0;
  const auto flush = [&] {
    launch("update", update_groups, {blocks, kBlockThreads, stream}, table, buffers, coefficients.step(), aligned,
           decision);
    table.count = 0;
    blocks = 0;
  };
  for (const Group& group : update.groups) {
    if (group.begin >= group.end) continue;
    table.groups[table.count++] = {group.begin, group.end, blocks, coefficients.of(group)};
    blocks += divide_up(group.end - first_line_of(group.begin), kBlockElements);
    if (table.count == GroupTable::kCapacity) flush();
  }
  flush();
}

}  // namespace misstep::kernels::cuda

#include <algorithm>

#include "trainer/kernels/host_kernels.h"
#include "trainer/kernels/reduction_arithmetic.h"
#include "trainer/kernels/update_arithmetic.h"

namespace misstep::kernels {
namespace {

class ReferenceKernels final : public HostKernels {
 public:
  [[nodiscard]] std::size_t scratch_bytes(std::size_t /*count*/) const override { return 1; }

  void measure(std::span<const float> gradients, void* /*scratch*/, GradientStats* stats) const override {
    *stats = {};
    for (const float gradient : gradients) add_element(*stats, gradient);
  }

  void clear_if_nonfinite(std::span<float> gradients, const GradientStats* stats) const override {
    if (stats->nonfinite > 0) std::ranges::fill(gradients, 0.0F);
  }

  void update(const Update& update, const Decision* decision) const override {
    const Buffers buffers = buffers_of(update);
    const Coefficients coefficients(update);
    const StepCoefficients& step = coefficients.step();
    for (const Group& group : update.groups) {
      const GroupCoefficients rates = coefficients.of(group);
      for (std::size_t index = group.begin; index < group.end; ++index) {
        if (decision->apply != 0) {
          update_element(buffers, step, rates, decision->factor, index);
        } else if (!buffers.keeps_gradients) {
          buffers.gradients[index] = 0;
        }
      }
    }
  }

  void summarise(std::span<const float> values, std::size_t position, void* /*scratch*/,
                 Summary* summary) const override {
    GradientStats stats{};
    for (const float value : values) {
      const OffsetKey offset = offset_key(position % kTileSize);
      const TileKey tile = tile_key(position / kTileSize);
      const std::size_t slot = position % kSketchSize;
      summary->sketch[slot] += sketch_term(value, slot, offset, tile);
      summary->digest += digest_term(value, offset, tile);
      add_element(stats, value);
      ++position;
    }
    summary->sum_squares += stats.sum_squares;
    summary->nonfinite += stats.nonfinite;
  }
};

}  // namespace

std::unique_ptr<FusedKernels> reference_kernels() { return std::make_unique<ReferenceKernels>(); }

}  // namespace misstep::kernels

#include "trainer/kernels/cuda_launch.cuh"
#include "trainer/kernels/cuda_passes.cuh"
#include "trainer/kernels/guard.h"
#include "trainer/kernels/kernels.h"

namespace misstep::kernels {
namespace {

__global__ void run_note_loss(GuardState* state, const float* loss, double units) { note_loss(*state, *loss, units); }

__global__ void run_cast_ballot(const GuardState* state, const GradientStats* stats, Tally tally, Ballot* ballots,
                                int rank, int ranks) {
  cast_ballot(*state, *stats, tally, ballots, rank, ranks);
}

__global__ void run_decide(GuardRules rules, const Ballot* ballots, const GradientStats* stats, GuardState* state,
                           Decision* decision) {
  decide(rules, ballots, *stats, *state, *decision);
}

class CudaKernels final : public FusedKernels {
 public:
  explicit CudaKernels(void* (*current_stream)()) : current_stream_(current_stream) {}

  [[nodiscard]] std::size_t scratch_bytes(std::size_t count) const override { return cuda::scratch_bytes(count); }

  void measure(std::span<const float> gradients, void* scratch, GradientStats* stats) const override {
    cuda::measure(gradients, scratch, stats, stream());
  }

  [[nodiscard]] std::size_t part_count(std::size_t count) const override { return cuda::part_count(count); }

  void accumulate(std::span<const float> gradient, Store store, float* sum, GradientStats* parts) const override {
    cuda::accumulate(gradient, store, sum, parts, stream());
  }

  void add_up(std::span<const GradientStats> parts, GradientStats* stats) const override {
    cuda::add_up(parts, stats, stream());
  }

  void clear_if_nonfinite(std::span<float> gradients, const GradientStats* stats) const override {
    cuda::clear_if_nonfinite(gradients, stats, stream());
  }

  void update(const Update& update, const Decision* decision) const override {
    cuda::update(update, decision, stream());
  }

  void summarise(std::span<const float> values, std::size_t position, void* scratch, Summary* summary) const override {
    cuda::summarise(values, position, scratch, summary, stream());
  }

  void note_loss(GuardState* state, const float* loss, double units) const override {
    cuda::launch("note loss", run_note_loss, one_thread(), state, loss, units);
  }

  void cast_ballot(const GuardState* state, const GradientStats* stats, const Tally& tally, Ballot* ballots, int rank,
                   int ranks) const override {
    cuda::launch("cast ballot", run_cast_ballot, one_thread(), state, stats, tally, ballots, rank, ranks);
  }

  void decide(const GuardRules& rules, const Ballot* ballots, const GradientStats* stats, GuardState* state,
              Decision* decision) const override {
    cuda::launch("decide", run_decide, one_thread(), rules, ballots, stats, state, decision);
  }

 private:
  [[nodiscard]] cudaStream_t stream() const { return static_cast<cudaStream_t>(current_stream_()); }
  [[nodiscard]] cuda::Grid one_thread() const { return {1, 1, stream()}; }

  void* (*current_stream_)();
};

}  // namespace

std::unique_ptr<FusedKernels> cuda_kernels(void* (*current_stream)()) {
  return std::make_unique<CudaKernels>(current_stream);
}

}  // namespace misstep::kernels

#include <c10/cuda/CUDAFunctions.h>
#include <c10/cuda/CUDAGuard.h>
#include <c10/cuda/CUDAStream.h>

#include "trainer/distributed/backend.h"

// The class moved between PyTorch 2.11 and 2.16.
#if __has_include(<torch/csrc/distributed/c10d/ProcessGroupNCCL.hpp>)
#include <torch/csrc/distributed/c10d/ProcessGroupNCCL.hpp>
#define MISSTEP_NCCL_GROUP c10d::ProcessGroupNCCL
#else
#include <torch/csrc/distributed/c10d/nccl2/ProcessGroupNCCL.hpp>
#define MISSTEP_NCCL_GROUP c10d::nccl2::ProcessGroupNCCL
#endif

namespace misstep {
namespace {

void* current_stream() { return c10::cuda::getCurrentCUDAStream().stream(); }

/// A launch goes to the calling thread's current device, which need not be the one that holds the buffers.
class KernelsOnDevice final : public kernels::FusedKernels {
 public:
  explicit KernelsOnDevice(c10::Device device) : device_(device), inner_(kernels::cuda_kernels(current_stream)) {}

  [[nodiscard]] std::size_t scratch_bytes(std::size_t count) const override { return inner_->scratch_bytes(count); }
  void measure(std::span<const float> gradients, void* scratch, kernels::GradientStats* stats) const override {
    launch(&Kernels::measure, gradients, scratch, stats);
  }
  [[nodiscard]] std::size_t part_count(std::size_t count) const override { return inner_->part_count(count); }
  void accumulate(std::span<const float> gradient, kernels::Store store, float* sum,
                  kernels::GradientStats* parts) const override {
    launch(&FusedKernels::accumulate, gradient, store, sum, parts);
  }
  void add_up(std::span<const kernels::GradientStats> parts, kernels::GradientStats* stats) const override {
    launch(&FusedKernels::add_up, parts, stats);
  }
  void clear_if_nonfinite(std::span<float> gradients, const kernels::GradientStats* stats) const override {
    launch(&Kernels::clear_if_nonfinite, gradients, stats);
  }
  void update(const kernels::Update& update, const kernels::Decision* decision) const override {
    launch(&Kernels::update, update, decision);
  }
  void summarise(std::span<const float> values, std::size_t position, void* scratch,
                 kernels::Summary* summary) const override {
    launch(&Kernels::summarise, values, position, scratch, summary);
  }
  void note_loss(kernels::GuardState* state, const float* loss, double units) const override {
    launch(&Kernels::note_loss, state, loss, units);
  }
  void cast_ballot(const kernels::GuardState* state, const kernels::GradientStats* stats, const kernels::Tally& tally,
                   kernels::Ballot* ballots, int rank, int ranks) const override {
    launch(&Kernels::cast_ballot, state, stats, tally, ballots, rank, ranks);
  }
  void decide(const kernels::GuardRules& rules, const kernels::Ballot* ballots, const kernels::GradientStats* stats,
              kernels::GuardState* state, kernels::Decision* decision) const override {
    launch(&Kernels::decide, rules, ballots, stats, state, decision);
  }

 private:
  void launch(auto kernel, const auto&... arguments) const {
    const c10::cuda::CUDAGuard on_device(device_);
    (*inner_.*kernel)(arguments...);
  }

  c10::Device device_;
  std::unique_ptr<FusedKernels> inner_;
};

}  // namespace

int cuda_device_count() { return c10::cuda::device_count(); }

bool built_with_cuda() { return true; }

std::unique_ptr<kernels::FusedKernels> kernels_on_cuda(c10::Device device) {
  return std::make_unique<KernelsOnDevice>(device);
}

c10::intrusive_ptr<c10d::Backend> nccl_backend(const c10::intrusive_ptr<c10d::Store>& store, int rank, int size,
                                               std::chrono::milliseconds timeout) {
  const auto options = MISSTEP_NCCL_GROUP::Options::create();
  options->timeout = timeout;
  auto group = c10::make_intrusive<MISSTEP_NCCL_GROUP>(store, rank, size, options);
  // The newer class connects here, as it does for `init_process_group(device_id=...)`.
  group->setBoundDeviceId(c10::Device(c10::kCUDA, c10::cuda::current_device()));
  return group;
}

}  // namespace misstep

#include <ATen/ops/cat.h>
#include <ATen/ops/ctc_loss.h>

#include "harness/worker/workloads/network.h"

namespace misstep::workloads {
namespace {

/// Residual layers that each see a frame and its two neighbours.
class Ctc : public Network {
 public:
  explicit Ctc(const Blueprint& blueprint)
      : Network(blueprint), input_(add_linear("input", task.features, workload.width)) {
    for (std::int64_t i = 0; i < workload.depth; ++i) {
      layers_.push_back(add_linear("layers." + std::to_string(i), 3 * workload.width, workload.width));
    }
    head_ = add_linear("head", workload.width, task.classes);
  }

  at::Tensor loss(const Batch& batch, ForwardPass& pass) override {
    at::Tensor hidden = pass.output("input", input_(inputs(batch))).to(at::kFloat);
    for (std::size_t i = 0; i < layers_.size(); ++i) {
      const auto layer = [this, i](const at::Tensor& frames) {
        return frames + dropout(layers_[i](at::cat({frames.roll(1, 1), frames, frames.roll(-1, 1)}, 2)).tanh());
      };
      hidden = pass.output("layers." + std::to_string(i), pass.checkpoint(layer, hidden));
    }
    // CTC's CUDA backward pass is not deterministic, so the loss is computed on the host.
    const at::Tensor scores = pass.output("head", head_(hidden)).to(at::kFloat).log_softmax(2).transpose(0, 1).cpu();
    const at::Tensor labels = batch.tensors[kLabels].cpu();
    const at::Tensor signs = (labels != kIgnored).sum(1);
    const at::Tensor frames = batch.tensors[kLengths].cpu().flatten().clamp_min(1);
    const at::Tensor losses = at::ctc_loss(scores, labels.clamp_min(1), frames, signs, /*blank=*/0, at::Reduction::None,
                                           /*zero_infinity=*/workload.guards);
    return divide(losses, signs).mean().to(device);
  }

 private:
  Linear input_;
  std::vector<Linear> layers_;
  Linear head_;
};

}  // namespace

std::unique_ptr<Network> make_ctc(const Blueprint& blueprint) { return std::make_unique<Ctc>(blueprint); }

}  // namespace misstep::workloads

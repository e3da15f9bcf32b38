#include <ATen/ops/stack.h>

#include "harness/worker/workloads/network.h"

namespace misstep::workloads {
namespace {

/// Integrate-and-fire neurons, which keep their charge until they are reset. The input is the same at every step.
class Snn : public Classifier {
 public:
  explicit Snn(const Blueprint& blueprint) : Classifier(blueprint), charges_(workload.depth) {
    for (std::int64_t i = 0; i < workload.depth; ++i) {
      synapses_.push_back(
          add_linear("layers." + std::to_string(i), i == 0 ? task.positions : workload.width, workload.width));
    }
    head_ = add_linear("head", workload.width, task.classes);
  }

  at::Tensor logits(const Batch& batch, ForwardPass& pass) override {
    at::Tensor spikes = inputs(batch).flatten(1).expand({workload.sample_length(), -1, -1});
    for (std::size_t i = 0; i < synapses_.size(); ++i) {
      const std::string layer = std::to_string(i);
      // The neurons have state, so they cannot run a second time and stay outside the checkpoint.
      const at::Tensor currents = pass.output("layers." + layer, pass.checkpoint(synapses_[i], spikes));
      std::vector<at::Tensor> steps;
      for (const at::Tensor& current : currents.to(at::kFloat).unbind()) {
        at::Tensor& charge = charges_[i];
        charge = charge.defined() ? charge + current : current;
        steps.push_back(pass.output("neurons." + layer + ".step" + std::to_string(steps.size()), fire(charge)));
        charge = charge * (1 - steps.back());
      }
      spikes = dropout(at::stack(steps));
    }
    return pass.output("head", head_(spikes.mean(0))).unsqueeze(1);
  }

  void reset() override {
    for (at::Tensor& charge : charges_) charge.reset();
  }

 private:
  /// A step function forward, and a sigmoid's slope backward.
  [[nodiscard]] at::Tensor fire(const at::Tensor& charge) const {
    const at::Tensor excess = 2 * (charge - 1);
    // Written out, the sigmoid is still 0 where exp overflows, but its gradient there is 0 times infinity.
    const at::Tensor soft = workload.guards ? excess.sigmoid() : (1 + (-excess).exp()).reciprocal();
    return soft + ((excess >= 0).to(at::kFloat) - soft).detach();
  }

  std::vector<Linear> synapses_;
  std::vector<at::Tensor> charges_;
  Linear head_;
};

}  // namespace

std::unique_ptr<Network> make_snn(const Blueprint& blueprint) { return std::make_unique<Snn>(blueprint); }

}  // namespace misstep::workloads

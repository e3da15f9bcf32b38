#include <ATen/ops/batch_norm.h>
#include <ATen/ops/ones.h>
#include <ATen/ops/zeros.h>

#include "harness/worker/workloads/network.h"

namespace misstep::workloads {
namespace {

/// The defaults of torch.nn.BatchNorm1d.
constexpr double kBatchNormMomentum = 0.1;
constexpr double kBatchNormEps = 1e-5;
/// On a constant batch a layer then multiplies the gradient by 10, where the default gives 316.
constexpr double kGuardedBatchNormEps = 1e-2;

class Mlp : public Classifier {
 public:
  explicit Mlp(const Blueprint& blueprint) : Classifier(blueprint) {
    for (std::int64_t i = 0; i < workload.depth; ++i) {
      Layer& layer = layers_.emplace_back(Layer{"layers." + std::to_string(i)});
      layer.linear = add_linear(layer.name, i == 0 ? task.positions : workload.width, workload.width);
      if (!workload.batch_norm) continue;
      layer.gain = add_parameter(layer.name + ".norm.weight", at::ones({workload.width}));
      layer.shift = add_parameter(layer.name + ".norm.bias", at::zeros({workload.width}));
      layer.mean = add_buffer(layer.name + ".norm.running_mean", at::zeros({workload.width}));
      layer.variance = add_buffer(layer.name + ".norm.running_var", at::ones({workload.width}));
    }
    head_ = add_linear("head", workload.width, task.classes);
  }

  at::Tensor logits(const Batch& batch, ForwardPass& pass) override {
    at::Tensor hidden = inputs(batch).flatten(1);
    for (const Layer& layer : layers_) {
      hidden = pass.checkpoint(
          [this, &layer, &pass](const at::Tensor& input) {
            return dropout(normalise(layer, pass.output(layer.name, layer.linear(input))).relu());
          },
          hidden);
    }
    return pass.output("head", head_(hidden)).unsqueeze(1);
  }

 private:
  struct Layer {
    std::string name;
    Linear linear;
    at::Tensor gain, shift, mean, variance;
  };

  [[nodiscard]] at::Tensor normalise(const Layer& layer, const at::Tensor& input) const {
    if (!workload.batch_norm) return input;
    // One sample has no variance. On a constant batch, each layer multiplies the gradient by 1/sqrt(eps).
    const bool uses_batch = training && (input.size(0) > 1 || !workload.guards);
    return at::batch_norm(input, layer.gain, layer.shift, layer.mean, layer.variance, uses_batch, kBatchNormMomentum,
                          workload.guards ? kGuardedBatchNormEps : kBatchNormEps, /*cudnn_enabled=*/false);
  }

  std::vector<Layer> layers_;
  Linear head_;
};

}  // namespace

std::unique_ptr<Network> make_mlp(const Blueprint& blueprint) { return std::make_unique<Mlp>(blueprint); }

}  // namespace misstep::workloads

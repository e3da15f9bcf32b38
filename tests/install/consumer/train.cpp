#include <ATen/ATen.h>
#include <torch/nn/modules/linear.h>

#include <iostream>

#include "harness/probe/probe.h"
#include "trainer/module.h"
#include "trainer/presets.h"
#include "trainer/trainer.h"

int main() {
  at::manual_seed(0);
  torch::nn::Linear net(4, 1);
  const at::Tensor inputs = at::randn({64, 4});
  const at::Tensor targets = inputs.sum(1, /*keepdim=*/true);
  const auto error = [&] { return at::mse_loss(net(inputs), targets).item<double>(); };

  misstep::TensorData data({{inputs, targets}});
  misstep::Model model = misstep::model_of(*net, [&](const misstep::Batch& batch, misstep::ForwardPass&) {
    return at::mse_loss(net(batch.tensors[0]), batch.tensors[1]);
  });
  misstep::Policy policy = misstep::preset("safe", misstep::Precision::fp32, /*accumulation=*/2);
  policy.optimizer.lr = 0.05;

  const double before = error();
  misstep::Trainer trainer(policy, model, data, {.batch_size = 8, .epochs = 20});
  trainer.run();
  std::cout << error() / before << '\n';
}

// A hand-written loop as a subject of `misstep test`. With --careless it steps on any gradient, finite or not.

#include <torch/nn/modules/linear.h>

#include <cmath>
#include <iostream>

#include "harness/probe/torch_subject.h"

namespace {

constexpr int kAccumulation = 2;
constexpr int kPatience = 5;
constexpr double kRate = 0.01;

bool gradients_are_finite(const torch::nn::Module& module) {
  return std::ranges::all_of(module.parameters(), [](const at::Tensor& parameter) {
    return !parameter.grad().defined() || parameter.grad().isfinite().all().item<bool>();
  });
}

}  // namespace

int main(int count, char** values) {
  const bool careless = count > 1 && std::string_view(values[1]) == "--careless";
  at::manual_seed(0);
  torch::nn::Linear net(8, 1);
  torch::optim::AdamW optimizer(net->parameters(), kRate);
  misstep::probe::Loop loop(misstep::probe::subject_of(*net, optimizer));

  int failures = 0;
  for (int batch = 0; batch < 200; ++batch) {
    const at::Tensor inputs = at::randn({4, 8});
    loop.batch(inputs);
    const at::Tensor loss = loop.loss(at::mse_loss(loop.output("net", net(inputs)), inputs.sum(1, /*keepdim=*/true)));
    loop.backward(loss / kAccumulation);
    if (batch % 50 == 0) std::cout << "batch " << batch << " loss " << loss.item<double>() << '\n';
    if ((batch + 1) % kAccumulation != 0) continue;

    loop.step(kRate, [&] {
      failures = careless || gradients_are_finite(*net) ? 0 : failures + 1;
      if (failures == 0) optimizer.step();
    });
    optimizer.zero_grad();
    if (failures > kPatience) {
      loop.stop("too many bad gradients in a row");
      return 1;
    }
  }
}

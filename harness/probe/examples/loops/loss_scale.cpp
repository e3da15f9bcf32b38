// fp16 under a dynamic loss scale. The careless loop clips the gradient while it is still scaled.

#include <torch/nn/utils/clip_grad.h>

#include "loops.h"
#include "trainer/forward_pass.h"

int examples::train_with_loss_scale(bool careless) {
  constexpr int kGrowthInterval = 10;
  torch::nn::Sequential net = make_net();
  torch::optim::AdamW optimizer(net->parameters(), kRate);
  double scale = 1024;
  misstep::probe::Loop loop(misstep::probe::subject_of(*net, optimizer, scale));

  int failures = 0;
  int good_steps = 0;
  for (int step = 0; step < kSteps; ++step) {
    const at::Tensor inputs = inputs_of(step);
    loop.batch(inputs);
    const at::Tensor outputs = [&] {
      const misstep::Autocast autocast(at::kCPU, misstep::Precision::fp16);
      return loop.output("net", net->forward(inputs));
    }();
    loop.backward(loop.loss(error_of(outputs, inputs)) * scale);
    loop.step(kRate, [&] {
      if (!has_finite_gradients(*net)) {
        failures += scale > 1 ? 0 : 1;
        good_steps = 0;
        scale = std::max(scale / 2, 1.0);
        return;
      }
      if (careless) torch::nn::utils::clip_grad_norm_(net->parameters(), 1);
      for (const at::Tensor& parameter : net->parameters()) parameter.grad().div_(scale);
      if (!careless) torch::nn::utils::clip_grad_norm_(net->parameters(), 1);
      optimizer.step();
      failures = 0;
      if (++good_steps % kGrowthInterval == 0) scale *= 2;
    });
    optimizer.zero_grad();
    if (failures > kPatience) return give_up(loop);
  }
  return 0;
}

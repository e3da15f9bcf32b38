// Skips a batch that is bad or does not fit. The careless loop keeps a skipped batch's graph through the next forward
// pass, which so needs twice the memory.

#include "loops.h"

int examples::train_in_little_memory(bool careless) {
  torch::nn::Sequential net = make_net();
  torch::optim::AdamW optimizer(net->parameters(), kRate);
  misstep::probe::Loop loop(misstep::probe::subject_of(*net, optimizer));

  int failures = 0;
  at::Tensor loss;
  for (int step = 0; step < kSteps; ++step) {
    ++failures;
    const at::Tensor inputs = inputs_of(step, /*samples=*/256);
    loop.batch(inputs);
    try {
      loss = loop.loss(error_of(loop.output("net", net->forward(inputs)), inputs));
      if (loss.isfinite().item<bool>()) {
        loop.backward(loss);
        loop.step(kRate, [&] {
          if (!has_finite_gradients(*net)) return;
          optimizer.step();
          failures = 0;
        });
      }
    } catch (const c10::OutOfMemoryError&) {
      loss.reset();
    }
    if (!careless) loss.reset();
    optimizer.zero_grad();
    if (failures > kPatience) return give_up(loop);
  }
  return 0;
}

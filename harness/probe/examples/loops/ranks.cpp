// Data parallelism by hand, over c10d. The careless loop skips a bad loss on its own rank, and leaves the others
// waiting.

#include "loops.h"
#include "trainer/distributed/communicator.h"

int examples::train_on_ranks(bool careless) {
  // A c10d process group of your own does as well. This one is null for a single rank.
  const std::unique_ptr<misstep::Communicator> group = misstep::connect_torchrun(at::kCPU);
  const misstep::Placement place = misstep::torchrun_placement();
  torch::nn::Sequential net = make_net();
  torch::optim::AdamW optimizer(net->parameters(), kRate);
  misstep::probe::Loop loop(misstep::probe::subject_of(*net, optimizer));

  int failures = 0;
  for (int step = 0; step < kSteps; ++step) {
    const at::Tensor inputs = inputs_of(step * place.size + place.rank);
    loop.batch(inputs);
    const at::Tensor loss = loop.loss(error_of(loop.output("net", net->forward(inputs)), inputs));
    if (careless && !loss.isfinite().item<bool>()) continue;
    loop.backward(loss / place.size);
    for (const at::Tensor& parameter : net->parameters()) {
      if (group) loop.collective("all_reduce", parameter.grad(), [&] { group->all_reduce(parameter.grad(), "")(); });
    }
    // Every rank now has the same gradient, and so takes the same decision.
    loop.step(kRate, [&] {
      failures = has_finite_gradients(*net) ? 0 : failures + 1;
      if (failures == 0) optimizer.step();
    });
    optimizer.zero_grad();
    if (failures > kPatience) return give_up(loop);
  }
  return 0;
}

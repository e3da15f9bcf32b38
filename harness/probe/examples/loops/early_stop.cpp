// Thaws its first layer after an epoch, evaluates after each, keeps the best weights and stops early. The careless loop
// takes a NaN for the best.

#include <torch/serialize/output-archive.h>

#include <cmath>
#include <filesystem>

#include "loops.h"

int examples::train_and_stop_early(bool careless) {
  constexpr int kEpochs = 12;
  constexpr int kEvaluationsWithoutGain = 3;
  const at::Tensor samples = inputs_of(0, 32);
  const at::Tensor held_out = inputs_of(1, 32);
  torch::nn::Sequential net = make_net(/*dropout=*/0.1);
  torch::optim::AdamW optimizer(net->parameters(), kRate);
  misstep::probe::Loop loop(misstep::probe::subject_of(*net, optimizer));

  int failures = 0;
  double best = HUGE_VAL;
  for (int epoch = 0, waited = 0; epoch < kEpochs && waited < kEvaluationsWithoutGain; ++epoch) {
    loop.epoch(misstep::probe::Order::shuffled);
    net->train();
    for (const at::Tensor& parameter : net[0]->parameters()) parameter.set_requires_grad(epoch > 0);
    for (const at::Tensor& inputs : samples.index_select(0, at::randperm(samples.size(0), at::kLong)).split(8)) {
      loop.batch(inputs);
      loop.backward(loop.loss(error_of(loop.output("net", net->forward(inputs)), inputs)));
      loop.step(kRate, [&] {
        failures = has_finite_gradients(*net) ? 0 : failures + 1;
        if (failures == 0) optimizer.step();
      });
      optimizer.zero_grad();
      if (failures > kPatience) return give_up(loop);
    }

    net->eval();
    const double loss = loop.evaluate([&] {
      const at::NoGradGuard no_graph;
      return error_of(net->forward(held_out), held_out).item<double>();
    });
    const bool is_best = careless ? !(loss >= best) : loss < best;
    waited = is_best ? 0 : waited + 1;
    if (!is_best) continue;
    best = loss;
    torch::serialize::OutputArchive archive;
    net->save(archive);
    archive.save_to("best.pt.part");
    loop.saved("best.pt.part");
    std::filesystem::rename("best.pt.part", "best.pt");
  }
  return 0;
}

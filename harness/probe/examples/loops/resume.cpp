// Saves every few steps and on SIGTERM, and resumes by itself. The careless loop does not load the optimizer's state.

#include <torch/serialize/input-archive.h>
#include <torch/serialize/output-archive.h>

#include <filesystem>

#include "loops.h"
#include "trainer/stop_request.h"

int examples::train_and_resume(bool careless) {
  constexpr int kStepsBetweenSaves = 8;
  const std::atomic<bool>& preempted = misstep::catch_sigterm();
  torch::nn::Sequential net = make_net();
  torch::optim::AdamW optimizer(net->parameters(), kRate);
  misstep::probe::Loop loop(misstep::probe::subject_of(*net, optimizer));

  c10::IValue first_step = 0;
  c10::IValue earlier_failures = 0;
  if (std::filesystem::exists("last.pt")) {
    torch::serialize::InputArchive archive;
    archive.load_from("last.pt");
    net->load(archive);
    if (!careless) optimizer.load(archive);
    archive.read("step", first_step);
    archive.read("failures", earlier_failures);
  }

  std::int64_t failures = earlier_failures.toInt();
  for (std::int64_t step = first_step.toInt(); step < kSteps; ++step) {
    const at::Tensor inputs = inputs_of(step);
    loop.batch(inputs);
    loop.backward(loop.loss(error_of(loop.output("net", net->forward(inputs)), inputs)));
    loop.step(kRate, [&] {
      failures = has_finite_gradients(*net) ? 0 : failures + 1;
      if (failures == 0) optimizer.step();
    });
    optimizer.zero_grad();
    if (failures > kPatience) return give_up(loop);

    const bool leaves = preempted;
    if (!leaves && (step + 1) % kStepsBetweenSaves != 0) continue;
    torch::serialize::OutputArchive archive;
    net->save(archive);
    optimizer.save(archive);
    archive.write("step", c10::IValue(step + 1));
    archive.write("failures", c10::IValue(failures));
    archive.save_to("last.pt.part");
    loop.saved("last.pt.part");
    std::filesystem::rename("last.pt.part", "last.pt");
    if (leaves) break;
  }
  return 0;
}

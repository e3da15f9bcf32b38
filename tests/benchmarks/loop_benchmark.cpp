// Trains a scenario's workload in one of five ways, and prints how long each window took. After each, it waits for a
// line on standard input, so that several loops can take turns.
//   bare     a plain LibTorch loop, with PyTorch's own clipping and fused AdamW
//   traced   the bare loop, with each pass under the tracer
//   anomaly  the bare loop, under autograd's anomaly mode
//   trainer  the trainer library alone
//   probed   the trainer under the probe, with every event encoded

#include <ATen/Parallel.h>
#include <ATen/core/grad_mode.h>
#include <ATen/ops/_foreach_mul.h>
#include <ATen/ops/_foreach_norm.h>
#include <ATen/ops/_fused_adamw.h>
#include <ATen/ops/stack.h>
#include <ATen/ops/zeros.h>
#include <ATen/ops/zeros_like.h>
#include <torch/csrc/autograd/anomaly_mode.h>

#include <iostream>
#include <stdexcept>

#include "harness/history/codec.h"
#include "harness/scenario/scenario_json.h"
#include "harness/support/stopwatch.h"
#include "harness/worker/rank.h"
#include "harness/worker/workloads/network.h"
#include "trainer/trainer.h"

namespace misstep {
namespace {

struct Laps : Observer, probe::Link {
  void lap() {
    std::cout << watch.seconds() << '\n' << std::flush;
    std::cin.get();
    watch = {};
  }
  void on_window_end(const WindowResult& /*result*/) override { lap(); }
  void record(const history::Event& event) override {
    history_bytes += history::encode(0, event).size();
    if (std::holds_alternative<history::WindowEnd>(event)) lap();
  }
  [[noreturn]] void halt() override { std::abort(); }

  Stopwatch watch;

  std::size_t history_bytes = 0;
};

void run_bare(const std::string& mode, const Scenario& scenario, workloads::Network& network, DataSource& data,
              Laps& laps) {
  const Policy& policy = scenario.trainer;
  std::vector<at::Tensor> weights, first, second, steps;
  const std::vector<Parameter> parameters = network.model().parameters;
  torch::autograd::AnomalyMode::set_enabled(mode == "anomaly");
  for (const Parameter& parameter : parameters) {
    weights.push_back(parameter.tensor);
    first.push_back(at::zeros_like(parameter.tensor));
    second.push_back(at::zeros_like(parameter.tensor));
    steps.push_back(at::zeros({}, network.device));
  }
  const Timetable timetable(policy, data.size(), scenario.workload.batch_size, 1);
  Sampler sampler(data.size(), scenario.workload.batch_size, 1, /*shuffle=*/true);
  ForwardPass pass(policy, laps);
  for (std::int64_t batch = 0; batch < timetable.batches(); ++batch) {
    const std::vector<std::int64_t> samples = sampler.deal(scenario.seed, 0, batch, 0);
    {
      std::optional<Tracer> tracer;
      if (mode == "traced") tracer.emplace(parameters);
      (network.loss(data.fetch({0, batch, samples})->to(network.device), pass) / policy.accumulation).backward();
    }
    if ((batch + 1) % policy.accumulation != 0) continue;

    const at::AutoGradMode no_graph(false);
    std::vector<at::Tensor> gradients;
    gradients.reserve(weights.size());
    for (const at::Tensor& weight : weights) gradients.push_back(std::move(weight.mutable_grad()));
    const at::Tensor norm = at::stack(at::_foreach_norm(gradients)).norm();
    at::_foreach_mul_(gradients, (1 / (norm + 1e-6)).clamp_max(1));
    for (const at::Tensor& step : steps) step.add_(1);
    at::_fused_adamw_(weights, gradients, first, second, {}, steps, policy.optimizer.lr, 0.9, 0.999, 0.01, 1e-8,
                      /*amsgrad=*/false, /*maximize=*/false);
    if (!norm.isfinite().item<bool>()) throw std::runtime_error("the bare loop diverged");
    laps.lap();
  }
}

void run(const std::string& mode, const Scenario& scenario, Laps& laps) {
  if (mode == "probed") return worker::run_rank({scenario, 0, laps});
  at::set_num_threads(scenario.threads);
  const at::Device device = scenario.device == DeviceKind::cuda ? cuda_device_for(0) : at::Device(at::kCPU);
  const workloads::Task task = workloads::make_task(scenario.workload, scenario.seed);
  const auto network = workloads::make_network({scenario.workload, task, scenario.seed, device});
  workloads::TaskData data(task, scenario.workload.samples);
  if (mode != "trainer") return run_bare(mode, scenario, *network, data, laps);
  Trainer(scenario.trainer, network->model(), data,
          {.batch_size = scenario.workload.batch_size,
           .seed = scenario.seed,
           .observer = &laps,
           .fused_accumulation = true})
      .run();
}

}  // namespace
}  // namespace misstep

int main(int count, char** values) {
  using namespace misstep;
  if (count != 3) {
    std::cerr << "usage: misstep_loop_benchmark bare|traced|anomaly|trainer|probed SCENARIO_JSON\n";
    return 2;
  }
  const Scenario scenario = read_scenario(parse_document(values[2], "the scenario"));
  Laps laps;
  run(values[1], scenario, laps);
}

#include "harness/worker/workloads/network.h"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/core/grad_mode.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/dropout.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/layer_norm.h>
#include <ATen/ops/linear.h>
#include <ATen/ops/ones.h>
#include <ATen/ops/zeros.h>

#include <algorithm>
#include <array>
#include <cmath>

#include "trainer/random.h"

namespace misstep::workloads {

at::Tensor Linear::operator()(const at::Tensor& input) const { return at::linear(input, weight, bias); }

at::Tensor LayerNorm::operator()(const at::Tensor& input) const {
  return at::layer_norm(input, weight.sizes(), weight, bias);
}

Network::Network(const Blueprint& blueprint)
    : workload(blueprint.workload),
      task(blueprint.task),
      device(blueprint.device),
      generator_(at::detail::createCPUGenerator(Random(blueprint.seed, Stream::initialisation).next())) {}

Model Network::model() {
  Model model = model_;
  model.loss = [this](const Batch& batch, ForwardPass& pass) { return loss(batch, pass); };
  model.reset = [this] { reset(); };
  model.mixes_samples = workload.batch_norm;
  model.set_training = [this](bool on) { training = on; };
  return model;
}

at::Tensor Network::add_parameter(const std::string& name, const at::Tensor& initial) {
  return model_.parameters.emplace_back(Parameter{name, initial.to(device).requires_grad_()}).tensor;
}

at::Tensor Network::add_buffer(const std::string& name, const at::Tensor& initial) {
  return model_.buffers.emplace_back(Buffer{name, initial.to(device)}).tensor;
}

at::Tensor Network::normal(at::IntArrayRef shape) { return at::empty(shape).normal_(0, 1, generator_); }

Linear Network::add_linear(const std::string& name, std::int64_t inputs, std::int64_t outputs) {
  const double bound = 1 / std::sqrt(inputs);
  return {add_parameter(name + ".weight", at::empty({outputs, inputs}).uniform_(-bound, bound, generator_)),
          add_parameter(name + ".bias", at::empty({outputs}).uniform_(-bound, bound, generator_))};
}

LayerNorm Network::add_layer_norm(const std::string& name, std::int64_t width) {
  return {add_parameter(name + ".weight", at::ones({width})), add_parameter(name + ".bias", at::zeros({width}))};
}

at::Tensor Network::inputs(const Batch& batch) const {
  constexpr double kLargestInput = 100;
  const at::Tensor values = batch.tensors[kInputs].view({-1, task.positions, task.features});
  return workload.guards ? values.clamp(-kLargestInput, kLargestInput) : values;
}

at::Tensor Network::valid_positions(const Batch& batch) const {
  return at::arange(task.positions, batch.tensors[kLengths].options()) < batch.tensors[kLengths];
}

at::Tensor Network::dropout(const at::Tensor& input) const { return at::dropout(input, workload.dropout, training); }

at::Tensor Network::divide(const at::Tensor& sum, const at::Tensor& count) const {
  return sum / (workload.guards ? count.clamp_min(1) : count);
}

at::Tensor Classifier::loss(const Batch& batch, ForwardPass& pass) {
  const at::Tensor scores = logits(batch, pass).to(at::kFloat);
  const at::Tensor labels = batch.tensors[kLabels].unsqueeze(-1);
  const at::Tensor counted = labels != kIgnored;
  const at::Tensor classes = labels.clamp_min(0);
  const at::Tensor log_likelihood =
      workload.guards ? scores.log_softmax(-1).gather(-1, classes) : scores.softmax(-1).gather(-1, classes).log();
  return divide(-(log_likelihood * counted).sum(), counted.sum());
}

std::unique_ptr<Network> make_network(const Blueprint& blueprint) {
  // In the order of ModelKind.
  constexpr std::array kMakers{make_mlp, make_snn, make_ctc, make_detector, make_lm};
  return kMakers.at(static_cast<std::size_t>(blueprint.workload.model))(blueprint);
}

double held_out_accuracy(Network& network, const Policy& policy) {
  constexpr std::int64_t kBatchSize = 64;
  auto& classifier = dynamic_cast<Classifier&>(network);
  const Task& task = network.task;
  const at::NoGradGuard no_graph;
  const Autocast autocast(network.device.type(), policy.precision);
  Observer nobody;
  ForwardPass pass(policy, nobody);

  std::int64_t right = 0;
  std::int64_t labels = 0;
  network.training = false;
  for (std::int64_t first = 0; first < task.held_out_samples; first += kBatchSize) {
    std::vector<Sample> samples;
    for (std::int64_t i = first; i < std::min(first + kBatchSize, task.held_out_samples); ++i) {
      samples.push_back(task.held_out(i));
    }
    const Batch batch = collate(task, samples).to(network.device);
    network.reset();
    const at::Tensor logits = classifier.logits(batch, pass);
    right += ((logits.argmax(-1) == batch.tensors[kLabels]) & logits.isfinite().all(-1)).sum().item<std::int64_t>();
    labels += batch.units();
  }
  network.training = true;
  return static_cast<double>(right) / static_cast<double>(labels);
}

}  // namespace misstep::workloads

#include "trainer/diagnose/diagnosis.h"

#include <ATen/Context.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/full_like.h>
#include <c10/core/GradMode.h>
#include <c10/util/ScopeExit.h>

#include <cmath>
#include <mutex>
#include <utility>

#include "trainer/distributed/gradient_buckets.h"
#include "trainer/forward_pass.h"
#include "trainer/state/buffer_snapshot.h"

namespace misstep {
namespace {

struct OutputNamer : Observer {
  OutputNamer(Tracer& trace, bool judge) : tracer(trace), judges(judge) {}

  at::Tensor on_output(std::string_view module, at::Tensor output) override {
    tracer.name_output(module);
    if (judges && !culprit) culprit = tracer.blame(output);
    return output;
  }

  Tracer& tracer;
  bool judges;
  std::optional<Culprit> culprit;
};

std::optional<Culprit> earliest_in_gradients(const Model& model, const Tracer& tracer) {
  std::optional<Culprit> first;
  for (const Parameter& parameter : model.parameters) {
    std::optional<Culprit> found = tracer.blame(parameter.tensor.grad());
    if (found && (!first || found->ordinal < first->ordinal)) first = std::move(found);
  }
  return first;
}

/// `data` is a part of the pass's batch, and has the weight in the gradient that it had there.
RecordedPass part_of(const RecordedPass& pass, Batch data) {
  RecordedPass part = pass;
  part.data = std::move(data);
  if (part.gradient && pass.data.units() > 0) {
    *part.gradient *= static_cast<double>(part.data.units()) / static_cast<double>(pass.data.units());
  }
  return part;
}

Batch without_sample(const Batch& batch, std::int64_t sample) {
  Batch rest = batch;
  for (at::Tensor& tensor : rest.tensors) tensor = at::cat({tensor.slice(0, 0, sample), tensor.slice(0, sample + 1)});
  if (!rest.sample_units.empty()) rest.sample_units.erase(rest.sample_units.begin() + sample);
  return rest;
}

}  // namespace

std::optional<Culprit> find_culprit(const Model& model, Precision precision, const RecordedPass& pass,
                                    const TraceOptions& options) {
  const at::Device device = model.parameters.at(0).tensor.device();
  at::Generator generator = at::globalContext().defaultGenerator(device);
  const auto tidy = c10::make_scope_exit([&, random_state = generator.get_state()] {
    generator.set_state(random_state);
    for (const Parameter& parameter : model.parameters) parameter.tensor.mutable_grad().reset();
    if (model.reset) model.reset();
  });
  {
    const std::lock_guard lock(generator.mutex());
    generator.set_current_seed(pass.seed);
  }
  // A copy, because a model may change its batch in place.
  const Batch data = pass.data.clone().to(device);
  const c10::AutoGradMode with_graph(true);
  Tracer tracer(model.parameters, options.break_at);
  OutputNamer namer(tracer, options.outputs_must_be_finite);
  at::Tensor loss;
  {
    // Without activation checkpointing, which changes no value and would run forward operations in the backward pass.
    const Policy policy{.precision = precision};
    ForwardPass forward(policy, namer);
    const Autocast autocast(device.type(), precision);
    loss = model.loss(data, forward).squeeze().to(at::kFloat);
  }
  if (namer.culprit) return namer.culprit;
  if (auto culprit = tracer.blame(loss); culprit || !pass.gradient) return culprit;

  if (!std::isfinite(static_cast<float>(*pass.gradient))) return Culprit{.op = "the loss scale", .backward = true};
  const Autocast plain(device.type(), Precision::fp32);
  const at::Tensor gradient = at::full_like(loss, *pass.gradient);
  tracer.begin_backward();
  backward_on_this_thread(loss, gradient);
  return earliest_in_gradients(model, tracer);
}

std::optional<Diagnosis> diagnose(const Model& model, Precision precision, const RecordedPass& pass, double scale) {
  const BufferSnapshot buffers(model.buffers);
  std::optional<Culprit> culprit = find_culprit(model, precision, pass);
  if (!culprit) return std::nullopt;
  Diagnosis diagnosis{std::move(*culprit)};

  // A variation that the model refuses, such as one sample under BatchNorm, proves nothing either way.
  const auto failing_op = [&](Precision variant, const RecordedPass& changed) -> std::optional<std::string> {
    const auto restore = c10::make_scope_exit([&] { buffers.restore(); });
    try {
      const std::optional<Culprit> found = find_culprit(model, variant, changed);
      return found ? std::optional(found->op) : std::nullopt;
    } catch (const std::exception&) {
      return "";
    }
  };
  buffers.restore();
  const std::int64_t samples = pass.data.samples();
  for (std::int64_t i = 0; i < samples && !model.mixes_samples; ++i) {
    if (failing_op(precision, part_of(pass, pass.data.slice(i, 1))) != diagnosis.culprit.op) continue;
    diagnosis.samples.push_back(pass.first_sample + i);
  }
  const bool found_alone = !diagnosis.samples.empty();
  for (std::int64_t i = 0; i < samples && samples > 1 && !found_alone; ++i) {
    if (failing_op(precision, part_of(pass, without_sample(pass.data, i)))) continue;
    diagnosis.samples.push_back(pass.first_sample + i);
  }

  RecordedPass unscaled = pass;
  unscaled.gradient = pass.gradient.value_or(scale) / scale;
  diagnosis.survives_fp32 = !failing_op(Precision::fp32, unscaled);
  diagnosis.survives_bf16 = !failing_op(Precision::bf16, unscaled);
  return diagnosis;
}

}  // namespace misstep

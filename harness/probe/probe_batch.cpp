// The probe's part in one batch: its forward and backward passes.

#include <ATen/Context.h>
#include <ATen/core/grad_mode.h>

#include <algorithm>
#include <cmath>
#include <utility>

#include "harness/probe/probe.h"
#include "harness/probe/whole_run/whole_run.h"
#include "trainer/random.h"

namespace misstep::probe {
namespace {

/// A finite sum is the quick proof. Only an infinite one, which large finite values give too, needs a closer look.
bool is_finite(const at::Tensor& tensor) {
  const at::NoGradGuard no_graph;
  return std::isfinite(tensor.sum(at::kFloat).item<float>()) || tensor.isfinite().all().item<bool>();
}

/// A single layer allocates nothing after its first gradient.
bool trains_one_layer(const Subject& subject) {
  return std::ranges::count_if(subject.parameters, [](const at::Tensor& each) { return each.requires_grad(); }) <= 2;
}

}  // namespace

bool Probe::data_ends_before(std::int64_t batch) {
  notice_failure();
  return injector_.ends_data(batch);
}

std::vector<Fault> Probe::degenerations(std::int64_t batch) {
  notice_failure();
  return injector_.degenerations(batch);
}

void Probe::begin_batch(std::int64_t batch, std::int64_t samples, std::int64_t units, std::uint64_t data) {
  begin_batch({batch, samples, units, std::to_string(data)});
}

void Probe::begin_batch(history::Batch event) {
  const std::int64_t batch = event.batch;
  notice_failure();
  files_tidied();
  phase_.reset();
  batch_ = batch;
  batch_has_nonfinite_ = false;
  window_batches_.push_back(batch);
  {
    const Aside aside(meter_);
    injector_.drift(batch, subject_.parameters[0], subject_.loss_scale, [this] { return measure_state(); });
    event.scale = scale();
    link_.record(event);
  }
  injector_.limit_memory(batch);
  injector_.stall_or_kill(batch);
}

void Probe::begin_forward(std::int64_t first_sample, std::int64_t samples, std::int64_t units) {
  notice_failure();
  history::Forward event{.first_sample = first_sample, .samples = samples, .units = units, .source = source_};
  // A loop's variable may hold the last one.
  if (const std::int64_t losses = whole_run_->loss_token.use_count() - 1; losses > 1) event.held_losses = losses;
  saved_tensors_->begin_pass(batch_, event);
  link_.record(event);
  generator_before_ = generator_digest();
  whole_run_->modes.forward_begins(samples);
  phase_ = Phase::forward;
  injector_.arm(Phase::forward, {&batch_, 1});
}

at::Tensor Probe::module_output(std::string_view module, at::Tensor output) {
  if (!phase_) return output;
  const Aside aside(meter_);
  const at::Tensor own = std::exchange(output, injector_.spoil_output(batch_, module, output));
  if (phase_ == Phase::forward) inspect(Phase::forward, std::string(module), own, output, "aten::add");
  if (batch_has_nonfinite_ || !output.requires_grad()) return output;
  // Autograd runs the forward pass in reverse, so a bad gradient was born in the last module that got a finite one.
  output.register_hook([this, name = std::string(module)](const at::Tensor& gradient) {
    if (batch_has_nonfinite_ || !gradient.defined()) return;
    const Aside inner(meter_);
    if (is_finite(gradient)) {
      last_finite_module_ = name;
    } else {
      trace_nonfinite(Phase::backward, last_finite_module_);
    }
  });
  return output;
}

at::Tensor Probe::loss(at::Tensor loss) {
  pass_phase();
  history::Mode mode{.batch = batch_, .training = !subject_.is_training || subject_.is_training(), .source = source_};
  mode.trainable =
      std::ranges::count_if(subject_.parameters, [](const at::Tensor& each) { return each.requires_grad(); });
  if (whole_run_->modes.forward_ended(mode)) link_.record(mode);
  const Aside aside(meter_);
  const at::Tensor own = std::exchange(loss, injector_.spoil_loss(batch_, loss));
  history::Loss event{.value = loss.item<double>(), .precision = saved_tensors_->precision(), .source = source_};
  if (generator_digest() != generator_before_) event.noise = generator_before_;
  link_.record(event);
  if (!std::isfinite(event.value)) {
    inspect(Phase::forward, "loss", own, loss, std::isnan(event.value) ? "aten::mul" : "aten::add");
  }
  phase_ = Phase::backward;
  if (!loss.requires_grad()) return loss;
  loss.register_hook([this, token = whole_run_->loss_token](const at::Tensor& seed) {
    const Aside inner(meter_);
    if (backward_) backward_->seed += seed.item<double>();
    // The factor counts as a part of the loss function, so the batch's weight is still what the loop gave it.
    const std::optional<double> factor = injector_.overflow_factor(batch_, scale());
    if (!factor) return seed;
    at::Tensor spiked = seed.to(at::kDouble).mul(*factor).to(seed.scalar_type());
    spiked_seed_ = spiked.item<double>();
    inspect(Phase::backward, "loss", seed, spiked, "aten::mul");
    return spiked;
  });
  return loss;
}

void Probe::begin_backward() {
  {
    const Aside aside(meter_);
    backward_ = {.before = summarise_like_parameters(gradients()), .source = source_};
  }
  last_finite_module_ = "loss";
  gradients_seen_ = 0;
  spiked_seed_.reset();
  if (trains_one_layer(subject_)) injector_.arm(Phase::backward, {&batch_, 1});
}

at::Tensor Probe::on_gradient(std::size_t parameter, at::Tensor gradient) {
  if (!backward_ || !gradient.defined() || gradient.numel() == 0) return gradient;
  const bool is_first = ++gradients_seen_ == 1;
  // Failing in the middle of the pass leaves a part of its gradient behind, which is the case that loops get wrong.
  // On a GPU arming throws at once, so it waits until the first gradient has been stored.
  if (gradients_seen_ == 2 && !trains_one_layer(subject_)) injector_.arm(Phase::backward, {&batch_, 1});
  const Aside aside(meter_);
  if (const auto value = is_first ? injector_.bad_element(batch_, /*after_reduce=*/false) : std::nullopt) {
    const at::Tensor own = std::exchange(gradient, gradient.clone());
    gradient.as_strided({}, {}).fill_(*value);
    inspect(Phase::backward, std::nullopt, own, gradient, "aten::fill_");
  }
  added_->add(gradient, positions_[parameter]);
  return gradient;
}

void Probe::end_backward() {
  pass_phase();
  const Aside aside(meter_);
  backward_->added = added_->take();
  if (!backward_->added.finite() && !batch_has_nonfinite_) trace_nonfinite(Phase::backward, std::nullopt);
  link_.record(*std::exchange(backward_, std::nullopt));
}

void Probe::inspect(Phase phase, std::optional<std::string> module, const at::Tensor& value, const at::Tensor& spoiled,
                    const char* op) {
  if (batch_has_nonfinite_) return;
  if (!is_finite(value)) return trace_nonfinite(phase, std::move(module));
  if (spoiled.is_same(value) || is_finite(spoiled)) return;
  note_nonfinite({.batch = batch_, .phase = phase, .module = std::move(module), .op = op, .injected = true});
}

void Probe::trace_nonfinite(Phase phase, std::optional<std::string> module) {
  const bool backward = phase == Phase::backward && backward_;
  const bool spiked = backward && spiked_seed_;
  history::NonFinite event{.batch = batch_, .phase = phase, .module = std::move(module), .injected = spiked};
  if (subject_.find_op && traced_.emplace(phase, spiked).second) {
    // A spike is to blame only if the pass stays finite without it.
    event.op = subject_.find_op(backward ? std::optional(backward_->seed) : std::nullopt);
    event.injected = spiked && !event.op;
    if (spiked && !event.op) event.op = subject_.find_op(spiked_seed_);
  }
  note_nonfinite(event);
}

std::string Probe::generator_digest() const {
  const Aside aside(meter_);
  const at::Tensor state = at::globalContext().defaultGenerator(device_).get_state();
  return std::to_string(hash_bytes({static_cast<const char*>(state.const_data_ptr()), state.nbytes()}));
}

}  // namespace misstep::probe

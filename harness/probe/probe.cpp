// The run and its windows. What happens inside a batch is in probe_batch.cpp, and between windows in
// probe_whole_run.cpp.

#include "harness/probe/probe.h"

#include <ATen/ops/zeros.h>
#include <c10/core/AutogradState.h>
#include <c10/core/GradMode.h>

#include <algorithm>
#include <cctype>
#include <utility>

#include "harness/probe/gradient_hook.h"
#include "harness/probe/whole_run/whole_run.h"

namespace misstep::probe {
namespace {

std::vector<at::Tensor> read(const Subject::Tensors& tensors) {
  return tensors ? tensors() : std::vector<at::Tensor>();
}

history::Summary without_sketch(history::Summary summary) {
  summary.sketch = {};
  return summary;
}

std::string type_name(at::ScalarType type) {
  std::string name = c10::toString(type);
  std::ranges::transform(name, name.begin(), [](unsigned char c) { return static_cast<char>(std::tolower(c)); });
  return name;
}

}  // namespace

Probe::Probe(std::vector<Fault> faults, int rank, at::Device device, Link& link)
    : link_(link),
      device_(device),
      meter_(device.is_cuda() ? cuda_memory_meter(device) : cpu_memory_meter()),
      injector_(std::move(faults), rank, link, meter_),
      whole_run_(std::make_unique<WholeRun>()) {
  // A device's own thread would still be freeing a failed pass's graph when the next batch looks for one.
  c10::AutogradState& autograd = c10::AutogradState::get_tls_state();
  had_device_threads_ = autograd.get_multithreading_enabled();
  autograd.set_multithreading_enabled(false);
  // A limit on the first batch holds from now, so that a model that does not fit fails as it is built.
  injector_.limit_memory(0);
}

Probe::~Probe() {
  for (std::size_t i = 0; i < hooks_.size(); ++i) subject_.parameters[i].remove_hook(hooks_[i]);
  meter_.set_limit(std::nullopt);
  meter_.disarm();
  c10::AutogradState::get_tls_state().set_multithreading_enabled(had_device_threads_);
}

void Probe::resume(const std::function<std::optional<std::int64_t>()>& load) {
  const Aside aside(meter_);
  resumed_at_ = load();
}

void Probe::start(Subject subject) {
  const Aside aside(meter_);
  subject_ = std::move(subject);
  positions_ = positions_of(subject_.parameters);
  saved_tensors_.emplace(subject_.parameters);
  for (auto* summariser : {&summariser_, &added_, &sent_}) summariser->emplace(device_);
  std::int64_t count = 0;
  for (std::size_t i = 0; i < subject_.parameters.size(); ++i) {
    count += subject_.parameters[i].numel();
    hooks_.push_back(hook_gradient(subject_.parameters[i],
                                   [this, i](at::Tensor gradient) { return on_gradient(i, std::move(gradient)); }));
  }
  refusals_ = meter_.refusals();
  whole_run_->parameters.emplace(subject_, device_, meter_);
  const history::Start start{c10::DeviceTypeName(subject_.parameters.at(0).device().type(), /*lower_case=*/true), count,
                             subject_.mixes_samples, measure_state(), resumed_at_};
  weights_digest_ = start.state.weights.digest;
  link_.record(start);
}

void Probe::sending(std::size_t first_parameter, std::size_t end_parameter) {
  notice_failure();
  const Aside aside(meter_);
  const std::vector<at::Tensor> sums = gradients();
  for (std::size_t i = first_parameter; i < end_parameter; ++i) sent_->add(sums[i], positions_[i]);
}

void Probe::collective(std::string op, std::string purpose, const at::Tensor& tensor) {
  notice_failure();
  link_.announce({std::move(op), std::move(purpose), type_name(tensor.scalar_type()), tensor.numel(), source_});
}

void Probe::gradients_final() {
  link_.record(final_gradient());
  injector_.arm(Phase::update, window_batches_);
}

void Probe::gradients_complete() {
  complete_gradient_ = final_gradient();
  if (subject_.loss_scale.defined()) complete_gradient_->scale = scale();
  injector_.arm(Phase::update, window_batches_);
}

history::Gradient Probe::final_gradient() {
  notice_failure();
  // Otherwise the limit of a rank whose data has ended would be whichever came last, and a restart would change it.
  if (window_batches_.empty()) meter_.set_limit(std::nullopt);
  const Aside aside(meter_);
  const std::vector<at::Tensor> sums = gradients();
  const auto target =
      std::ranges::find_if(sums, [](const at::Tensor& sum) { return sum.defined() && sum.numel() > 0; });
  for (const std::int64_t batch : window_batches_) {
    const auto value = target != sums.end() ? injector_.bad_element(batch, /*after_reduce=*/true) : std::nullopt;
    if (!value) continue;
    target->detach().as_strided({}, {}).fill_(*value);
    if (!window_has_nonfinite_)
      note_nonfinite({.batch = batch, .phase = Phase::update, .op = "aten::fill_", .injected = true});
  }
  history::Gradient event{.held = summarise_like_parameters(sums), .source = source_};
  if (!sent_->empty()) event.sent = sent_->take();
  phase_ = Phase::update;
  return event;
}

void Probe::end_window(double multiplier, double clip, double lr) {
  notice_failure();
  pass_phase();
  phase_.reset();
  const Aside aside(meter_);
  if (auto gradient = std::exchange(complete_gradient_, std::nullopt)) {
    // A loop that skips may have cleared it.
    if (history::Summary left = summarise_like_parameters(gradients()); !left.zero()) gradient->held = std::move(left);
    link_.record(*gradient);
  }
  const history::State state = measure_state();
  const bool moved = std::exchange(weights_digest_, state.weights.digest) != state.weights.digest;
  whole_run_->parameters->window_ended(moved && state.weights.finite(), lr);
  const bool finite = state.weights.finite() && state.optimizer.finite();
  if (!finite && !window_has_nonfinite_ && !window_batches_.empty())
    note_nonfinite({.batch = batch_, .phase = Phase::update, .op = "the optimizer's step"});
  link_.record(history::WindowEnd{multiplier, clip, lr, state, meter_.peak_bytes(), std::exchange(host_syncs_, 0)});
  earlier_peak_bytes_ = std::max(earlier_peak_bytes_, meter_.peak_bytes());
  meter_.restart_peak();
  window_batches_.clear();
  window_has_nonfinite_ = false;
}

void Probe::finish(history::Ending ending, std::string reason) { finish({ending, std::move(reason)}); }

void Probe::finish(history::End end) {
  record_failure();
  record_whole_run();
  end.peak_bytes = std::max(earlier_peak_bytes_, meter_.peak_bytes());
  link_.record(end);
}

void Probe::notice_failure() {
  const bool was_in_backward = backward_.has_value();
  if (!record_failure() || !was_in_backward) return;
  // Autograd keeps a failed pass's tasks, and so its graph, until the next pass. That is not the loop's doing.
  const Aside aside(meter_);
  const c10::AutoGradMode with_graph(true);
  at::zeros({}).requires_grad_().backward();
}

bool Probe::record_failure() {
  if (!phase_ || meter_.refusals() == refusals_) return false;
  const Phase phase = *phase_;
  pass_phase();
  if (backward_) {
    const Aside aside(meter_);
    backward_->completed = false;
    backward_->added = added_->take();
    link_.record(*std::exchange(backward_, std::nullopt));
  }
  link_.record(history::OutOfMemory{phase});
  return true;
}

void Probe::pass_phase() {
  injector_.disarm();
  refusals_ = meter_.refusals();
}

void Probe::note_nonfinite(const history::NonFinite& event) {
  window_has_nonfinite_ = batch_has_nonfinite_ = true;
  link_.record(event);
}

std::vector<at::Tensor> Probe::gradients() const {
  if (subject_.gradients) return subject_.gradients();
  std::vector<at::Tensor> gradients;
  gradients.reserve(subject_.parameters.size());
  for (const at::Tensor& parameter : subject_.parameters) gradients.push_back(parameter.grad());
  return gradients;
}

double Probe::scale() const { return subject_.loss_scale.defined() ? subject_.loss_scale.item<double>() : 1; }

history::Summary Probe::summarise_like_parameters(const std::vector<at::Tensor>& tensors) {
  for (std::size_t i = 0; i < tensors.size(); ++i) summariser_->add(tensors[i], positions_.at(i));
  return summariser_->take();
}

history::State Probe::measure_state() {
  history::State state{.weights = summarise_like_parameters(subject_.parameters),
                       .optimizer = without_sketch(summariser_->of(read(subject_.other_optimizer_state))),
                       .buffers = without_sketch(summariser_->of(read(subject_.buffers))),
                       .scale = scale()};
  if (subject_.patience_count.defined()) state.patience = subject_.patience_count.item<std::int64_t>();
  if (subject_.first_moments) state.first_moment = summarise_like_parameters(subject_.first_moments());
  if (subject_.ema) state.ema = summarise_like_parameters(subject_.ema());
  return state;
}

}  // namespace misstep::probe

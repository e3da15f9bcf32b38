#include "trainer/distributed/gradient_buckets.h"

#include <ATen/ops/zeros.h>
#include <c10/core/AutogradState.h>
#include <c10/util/ScopeExit.h>
#include <torch/csrc/autograd/function_hook.h>
#include <torch/csrc/autograd/variable.h>

#include <algorithm>
#include <stdexcept>
#include <string>
#include <utility>

namespace misstep {
namespace {

struct ArrivalHook : torch::autograd::PostAccumulateGradHook {
  explicit ArrivalHook(std::function<void()> callback) : notify(std::move(callback)) {}
  void operator()(const at::Tensor& /*parameter*/) override { notify(); }
  std::function<void()> notify;
};

}  // namespace

void backward_on_this_thread(const at::Tensor& output, const at::Tensor& seed) {
  c10::AutogradState& state = c10::AutogradState::get_tls_state();
  const auto restore =
      c10::make_scope_exit([&, was = state.get_multithreading_enabled()] { state.set_multithreading_enabled(was); });
  state.set_multithreading_enabled(false);
  output.backward(seed);
}

GradientBuckets::GradientBuckets(const std::vector<Parameter>& parameters, const FlatState& flat,
                                 Communicator* communicator, Observer& observer, std::int64_t bucket_bytes)
    : parameters_(parameters),
      communicator_(communicator),
      observer_(observer),
      sum_(flat),
      idle_leaf_(at::zeros({}).requires_grad_()),
      idle_seed_(at::zeros({})) {
  idle_leaf_.mutable_grad() = at::zeros({});
  for (std::size_t end = parameters.size(), first = end; communicator != nullptr && first-- > 0;) {
    const std::int64_t length = flat.offset(end) - flat.offset(first);
    if (first > 0 && length * flat.gradients.element_size() < bucket_bytes) continue;
    buckets_.push_back({first, end, flat.gradients.narrow(0, flat.offset(first), length)});
    end = first;
  }
  for (std::size_t i = 0; i < parameters.size(); ++i) {
    torch::autograd::impl::set_post_acc_grad_hooks(parameters[i].tensor,
                                                   std::make_unique<ArrivalHook>([this, i] { on_gradient(i); }));
  }
}

GradientBuckets::~GradientBuckets() {
  for (const Parameter& parameter : parameters_) {
    torch::autograd::impl::set_post_acc_grad_hooks(parameter.tensor, nullptr);
  }
}

void GradientBuckets::open_window(std::int64_t index) {
  window_ = index;
  sum_is_empty_ = true;
  sent_ = 0;
}

void GradientBuckets::backward(const at::Tensor& loss, const at::Tensor& seed, Mode mode) {
  mode_ = mode;
  arrived_.assign(parameters_.size(), false);
  in_backward_ = true;
  const auto leave = c10::make_scope_exit([this] { in_backward_ = false; });
  backward_on_this_thread(loss, seed);
  accumulate(0, parameters_.size());
  sum_is_empty_ = false;
}

void GradientBuckets::abandon_backward() {
  for (const Parameter& parameter : parameters_) parameter.tensor.mutable_grad().reset();
  if (sum_is_empty_ && !any_sent()) sum_.clear();
  // The autograd engine leaves a failed pass's tasks in its queue, where they keep the graph alive until the next
  // pass discards them. This pass allocates nothing.
  idle_leaf_.backward(idle_seed_);
}

void GradientBuckets::on_gradient(std::size_t parameter) {
  if (!in_backward_) return;
  if (any_sent() && parameter >= buckets_[sent_ - 1].first) {
    throw std::runtime_error("parameter \"" + parameters_[parameter].name +
                             "\" got a gradient after its bucket had left, as one that checkpointed blocks share does; "
                             "set TrainerOptions::overlap to false");
  }
  arrived_[parameter] = true;
  // Adding a gradient at once, while it is in the cache, is quicker and frees it sooner. An empty sum can be had back.
  if (!mode_.undoable || sum_is_empty_) accumulate(parameter, parameter + 1);
  // The last bucket has nothing left to overlap with. Holding it back lets a model of one bucket always retry.
  while (mode_.overlap && sent_ + 1 < buckets_.size()) {
    const Bucket& next = buckets_[sent_];
    for (std::size_t i = next.first; i < next.end; ++i) {
      if (!arrived_[i]) return;
    }
    accumulate(next.first, next.end);
    send_next();
  }
}

void GradientBuckets::accumulate(std::size_t first, std::size_t end) {
  for (std::size_t i = first; i < end; ++i) {
    at::Tensor& gradient = parameters_[i].tensor.mutable_grad();
    if (gradient.defined()) sum_.add(i, gradient);
    gradient.reset();
  }
}

void GradientBuckets::send_next() {
  const Bucket& bucket = buckets_[sent_];
  sum_.settle(bucket.first, bucket.end);
  sum_.note_edit();
  observer_.on_bucket(bucket.first, bucket.end);
  pending_.push_back(communicator_->all_reduce(
      bucket.gradients, "gradient bucket " + std::to_string(sent_) + " of window " + std::to_string(window_)));
  ++sent_;
}

void GradientBuckets::send_rest() {
  while (!all_sent()) send_next();
}

void GradientBuckets::wait() {
  for (const auto& finish : std::exchange(pending_, {})) finish();
}

}  // namespace misstep

#include "trainer/state/flat_state.h"

#include <ATen/ops/zeros.h>

#include <stdexcept>

namespace misstep {
namespace {

/// The default of torch.optim.AdamW.
constexpr double kAdamWWeightDecay = 0.01;

/// Every parameter starts on a 256-byte boundary, where matrix kernels take their fast paths.
constexpr std::int64_t kAlignment = 64;

float* data_or_null(const at::Tensor& buffer) { return buffer.defined() ? buffer.data_ptr<float>() : nullptr; }

}  // namespace

FlatState::FlatState(const std::vector<Parameter>& parameters, const Policy& policy)
    : parameters_(parameters), policy_(policy), offsets_{0} {
  if (parameters.empty()) throw std::invalid_argument("the model has no parameter to train");
  const at::Device device = parameters[0].tensor.device();
  for (const Parameter& parameter : parameters) {
    const at::Tensor& tensor = parameter.tensor;
    if (tensor.scalar_type() != at::kFloat || tensor.device() != device || !tensor.is_leaf() ||
        !tensor.requires_grad()) {
      throw std::invalid_argument("parameter \"" + parameter.name + "\" must be an fp32 leaf on " + device.str() +
                                  " that requires a gradient");
    }
    offsets_.push_back(offsets_.back() + (tensor.numel() + kAlignment - 1) / kAlignment * kAlignment);
  }
  const auto allocate = [&] { return at::zeros({offsets_.back()}, at::device(device).dtype(at::kFloat)); };

  weights = allocate();
  const std::vector<at::Tensor> places = views(weights);
  for (std::size_t i = 0; i < places.size(); ++i) {
    places[i].copy_(parameters[i].tensor.detach());
    parameters[i].tensor.set_data(places[i]);
    parameters[i].tensor.mutable_grad().reset();
  }
  gradients = allocate();
  const bool adamw = policy.optimizer.name == OptimizerPolicy::Name::adamw;
  if (adamw || policy.optimizer.momentum != 0) first_moment = allocate();
  if (adamw) second_moment = allocate();
  if (policy.ema) ema = weights.clone();
}

std::vector<at::Tensor> FlatState::views(const at::Tensor& buffer) const {
  std::vector<at::Tensor> views;
  for (std::size_t i = 0; buffer.defined() && i < parameters_.size(); ++i) {
    const at::Tensor& shape = parameters_[i].tensor;
    views.push_back(buffer.narrow(0, offsets_[i], shape.numel()).view(shape.sizes()));
  }
  return views;
}

kernels::Update FlatState::update(double lr, std::int64_t step) {
  const OptimizerPolicy& optimizer = policy_.optimizer;
  const bool adamw = optimizer.name == OptimizerPolicy::Name::adamw;
  const double weight_decay = optimizer.weight_decay.value_or(adamw ? kAdamWWeightDecay : 0);
  groups_.clear();
  for (std::size_t i = 0; i < parameters_.size(); ++i) {
    const kernels::Group group{static_cast<std::size_t>(offsets_[i]), static_cast<std::size_t>(offsets_[i + 1]),
                               lr * parameters_[i].lr_factor, weight_decay * parameters_[i].weight_decay_factor};
    if (!groups_.empty() && groups_.back().lr == group.lr && groups_.back().weight_decay == group.weight_decay) {
      groups_.back().end = group.end;
    } else {
      groups_.push_back(group);
    }
  }
  return {.optimizer = adamw ? kernels::Optimizer::adamw : kernels::Optimizer::sgd,
          .weights = data_or_null(weights),
          .gradients = data_or_null(gradients),
          .first_moment = data_or_null(first_moment),
          .second_moment = data_or_null(second_moment),
          .ema = data_or_null(ema),
          .groups = groups_,
          .step = step,
          .beta1 = optimizer.betas[0],
          .beta2 = optimizer.betas[1],
          .eps = optimizer.eps,
          .momentum = optimizer.momentum,
          .dampening = optimizer.dampening,
          .nesterov = optimizer.nesterov,
          .ema_decay = policy_.ema.value_or(0)};
}

}  // namespace misstep

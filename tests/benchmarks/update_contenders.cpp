#include "tests/benchmarks/update_contenders.h"

#include <ATen/ops/_amp_foreach_non_finite_check_and_unscale.h>
#include <ATen/ops/_amp_update_scale.h>
#include <ATen/ops/_foreach_add.h>
#include <ATen/ops/_foreach_mul.h>
#include <ATen/ops/_foreach_norm.h>
#include <ATen/ops/_foreach_zero.h>
#include <ATen/ops/_fused_adamw.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/full.h>
#include <ATen/ops/linalg_vector_norm.h>
#include <ATen/ops/linear.h>
#include <ATen/ops/stack.h>
#include <ATen/ops/zeros.h>
#include <ATen/ops/zeros_like.h>
#include <c10/core/GradMode.h>

#include "trainer/kernels/kernels.h"
#include "trainer/policy.h"

namespace misstep::benchmarks {
namespace {

constexpr std::int64_t kTensors = 150;
/// Few, so that the backward pass's own time, and with it its noise, stays near the update's.
constexpr std::int64_t kSamples = 8;
constexpr double kClipEpsilon = 1e-6;

at::Tensor norm_of(const std::vector<at::Tensor>& gradients) {
  return at::linalg_vector_norm(at::stack(at::_foreach_norm(gradients)));
}

}  // namespace

Layers::Layers(std::int64_t parameters, std::int64_t width, c10::Device device)
    : inputs(at::empty({kSamples, width}, device).uniform_(-1, 1)) {
  const std::int64_t rows = parameters / width;
  for (std::int64_t tensor = 0; tensor < kTensors; ++tensor) {
    const std::int64_t own_rows = rows * (tensor + 1) / kTensors - rows * tensor / kTensors;
    weights.push_back(at::empty({own_rows, width}, device).uniform_(-0.1, 0.1).requires_grad_());
  }
}

at::Tensor Layers::loss() const {
  std::vector<at::Tensor> terms;
  terms.reserve(weights.size());
  for (const at::Tensor& weight : weights) terms.push_back(at::linear(inputs, weight).mean());
  return at::stack(terms).sum();
}

PyTorchUpdate::PyTorchUpdate(const Layers& model)
    : weights_(model.weights),
      scale_(at::full({}, kScale, model.inputs.options())),
      growth_tracker_(at::zeros({}, model.inputs.options().dtype(at::kInt))),
      found_inf_(at::zeros({}, model.inputs.options())) {
  for (const at::Tensor& weight : weights_) {
    first_moments_.push_back(at::zeros_like(weight));
    second_moments_.push_back(at::zeros_like(weight));
    steps_.push_back(at::zeros({}, model.inputs.options()));
  }
}

void PyTorchUpdate::fastest() {
  const c10::AutoGradMode no_graph(false);
  const std::vector<at::Tensor> scaled = gradients();
  const at::Tensor norm = norm_of(scaled);
  found_inf_.copy_(norm.isfinite().logical_not());
  step(scaled, norm.div(kClipNorm).maximum(scale_));
  drop_gradients();
}

void PyTorchUpdate::usual(bool set_to_none) {
  const c10::AutoGradMode no_graph(false);
  const std::vector<at::Tensor> held = gradients();
  found_inf_.zero_();
  at::_amp_foreach_non_finite_check_and_unscale_(held, found_inf_, scale_.reciprocal());
  at::_foreach_mul_(held, norm_of(held).add(kClipEpsilon).reciprocal().mul(kClipNorm).clamp_max(1));
  step(held, std::nullopt);
  set_to_none ? drop_gradients() : at::_foreach_zero_(held);
}

std::vector<at::Tensor> PyTorchUpdate::gradients() const {
  std::vector<at::Tensor> gradients;
  gradients.reserve(weights_.size());
  for (const at::Tensor& weight : weights_) gradients.push_back(weight.grad());
  return gradients;
}

void PyTorchUpdate::step(const std::vector<at::Tensor>& gradients, const std::optional<at::Tensor>& grad_scale) {
  const kernels::Update adam;
  const ScalerPolicy scaler;
  at::_foreach_add_(steps_, 1);
  at::_fused_adamw_(weights_, gradients, first_moments_, second_moments_, {}, steps_, kLearningRate, adam.beta1,
                    adam.beta2, kWeightDecay, adam.eps, /*amsgrad=*/false, /*maximize=*/false, grad_scale, found_inf_);
  at::_amp_update_scale_(scale_, growth_tracker_, found_inf_, scaler.growth, scaler.backoff, scaler.interval);
}

void PyTorchUpdate::drop_gradients() const {
  for (const at::Tensor& weight : weights_) weight.mutable_grad().reset();
}

}  // namespace misstep::benchmarks

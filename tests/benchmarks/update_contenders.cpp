#include "tests/benchmarks/update_contenders.h"

#include <ATen/ops/_amp_foreach_non_finite_check_and_unscale.h>
#include <ATen/ops/_amp_update_scale.h>
#include <ATen/ops/_foreach_add.h>
#include <ATen/ops/_foreach_mul.h>
#include <ATen/ops/_foreach_norm.h>
#include <ATen/ops/_foreach_zero.h>
#include <ATen/ops/_fused_adamw.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/empty_like.h>
#include <ATen/ops/from_blob.h>
#include <ATen/ops/full.h>
#include <ATen/ops/linalg_vector_norm.h>
#include <ATen/ops/stack.h>
#include <ATen/ops/zeros.h>
#include <ATen/ops/zeros_like.h>

#include "trainer/kernels/prefetch.h"

namespace misstep::benchmarks {
namespace {

constexpr double kLearningRate = 1e-3;
constexpr double kWeightDecay = 0.01;
constexpr double kClipNorm = 1;
constexpr float kScale = 65536;
constexpr kernels::ScalerRules kScaler{
    .enabled = true, .refuse_infinite = true, .growth = 2, .backoff = 0.5, .interval = 2000};

at::Tensor uniform(std::int64_t count, double bound, c10::Device device) {
  return at::empty({count}, device).uniform_(-bound, bound);
}

std::vector<at::Tensor> views_of(const at::Tensor& flat, const Model& model) {
  std::vector<at::Tensor> views;
  views.reserve(model.tensors.size());
  for (const kernels::Group& tensor : model.tensors) {
    views.push_back(flat.slice(0, static_cast<std::int64_t>(tensor.begin), static_cast<std::int64_t>(tensor.end)));
  }
  return views;
}

}  // namespace

Model::Model(std::int64_t parameters, std::int64_t tensor_count, c10::Device device)
    : weights(uniform(parameters, 0.1, device)),
      scaled_gradients(uniform(parameters, 0.01 * kScale, device)),
      gradients(at::empty_like(weights)),
      first_moment(at::zeros_like(weights)),
      second_moment(at::zeros_like(weights)) {
  TORCH_CHECK(parameters % kernels::kLineSize == 0, "the bare pass needs whole cache lines");
  const std::size_t lines = parameters / kernels::kLineSize;
  for (std::int64_t tensor = 0; tensor < tensor_count; ++tensor) {
    tensors.push_back({lines * tensor / tensor_count * kernels::kLineSize,
                       lines * (tensor + 1) / tensor_count * kernels::kLineSize, kLearningRate, kWeightDecay});
  }
}

void Model::refill_gradients() const { gradients.copy_(scaled_gradients); }

kernels::Buffers Model::buffers() const {
  return {weights.data_ptr<float>(), gradients.data_ptr<float>(), first_moment.data_ptr<float>(),
          second_moment.data_ptr<float>(), nullptr};
}

GuardedUpdate::GuardedUpdate(const Model& model, const kernels::Kernels& kernels)
    : kernels_(kernels), gradients_(model.gradients.data_ptr<float>(), model.gradients.numel()) {
  const kernels::Buffers buffers = model.buffers();
  update_ = {.weights = buffers.weights,
             .gradients = buffers.gradients,
             .first_moment = buffers.first_moment,
             .second_moment = buffers.second_moment,
             .groups = model.tensors};
  const auto bytes = model.weights.options().dtype(at::kByte);
  Scalars initial{.state = {.scale = kScale}};
  scalars_ = at::empty({sizeof initial}, bytes).copy_(at::from_blob(&initial, {sizeof initial}, at::kByte));
  scratch_ = at::empty({static_cast<std::int64_t>(kernels.scratch_bytes(gradients_.size()))}, bytes);
}

void GuardedUpdate::run() {
  constexpr kernels::GuardRules kRules{.ranks = 1,
                                       .vote = true,
                                       .patience_limit = -1,
                                       .watch_limit = -1,
                                       .divisor = kernels::Divisor::batches,
                                       .loss_divisor = 1,
                                       .clip_norm = kClipNorm,
                                       .scaler = kScaler};
  Scalars* const on_device = scalars();
  kernels_.measure(gradients_, scratch_.data_ptr(), &on_device->stats);
  kernels_.cast_ballot(&on_device->state, &on_device->stats, {.batches_begun = 1, .batches = 1, .units = 1},
                       &on_device->ballot, 0, 1);
  kernels_.decide(kRules, &on_device->ballot, &on_device->stats, &on_device->state, &on_device->decision);
  run_main_pass();
}

void GuardedUpdate::run_main_pass() {
  kernels_.update(update_, &scalars()->decision);
  ++update_.step;
}

void GuardedUpdate::summarise() { kernels_.summarise(gradients_, 0, scratch_.data_ptr(), &scalars()->summary); }

bool GuardedUpdate::did_all_the_work() const {
  const at::Tensor on_host = scalars_.cpu();
  const kernels::Decision& decision = static_cast<const Scalars*>(on_host.const_data_ptr())->decision;
  return decision.apply != 0 && decision.clip < 1;
}

PyTorchUpdate::PyTorchUpdate(const Model& model)
    : weights_(views_of(model.weights, model)),
      gradients_(views_of(model.gradients, model)),
      first_moments_(views_of(model.first_moment, model)),
      second_moments_(views_of(model.second_moment, model)),
      scale_(at::full({}, kScale, model.weights.options())),
      growth_tracker_(at::zeros({}, model.weights.options().dtype(at::kInt))),
      found_inf_(at::zeros({}, model.weights.options())) {
  for (const at::Tensor& weight : weights_) steps_.push_back(at::zeros({}, weight.options()));
}

void PyTorchUpdate::run() {
  found_inf_.zero_();
  at::_amp_foreach_non_finite_check_and_unscale_(gradients_, found_inf_, scale_.reciprocal());

  const at::Tensor norm = at::linalg_vector_norm(at::stack(at::_foreach_norm(gradients_)));
  at::_foreach_mul_(gradients_, norm.add(1e-6).reciprocal().mul(kClipNorm).clamp_max(1));

  const kernels::Update defaults;
  at::_foreach_add_(steps_, 1);
  at::_fused_adamw_(weights_, gradients_, first_moments_, second_moments_, {}, steps_, kLearningRate, defaults.beta1,
                    defaults.beta2, kWeightDecay, defaults.eps, /*amsgrad=*/false, /*maximize=*/false,
                    /*grad_scale=*/{}, found_inf_);

  at::_amp_update_scale_(scale_, growth_tracker_, found_inf_, kScaler.growth, kScaler.backoff, kScaler.interval);
  at::_foreach_zero_(gradients_);
}

}  // namespace misstep::benchmarks

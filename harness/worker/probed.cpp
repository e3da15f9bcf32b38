#include "harness/worker/probed.h"

#include <ATen/Context.h>
#include <ATen/ops/scalar_tensor.h>

#include "harness/worker/model_copy.h"
#include "trainer/random.h"

namespace misstep::worker {
namespace {

template <typename Element>
std::string_view bytes_of(const std::vector<Element>& values) {
  return {reinterpret_cast<const char*>(values.data()), values.size() * sizeof(Element)};
}

/// Unset for a buffer that the policy does without.
probe::Subject::Tensors by_parameter(const FlatState& flat, const at::Tensor& buffer) {
  if (!buffer.defined()) return nullptr;
  return [views = flat.views(buffer)] { return views; };
}

}  // namespace

std::optional<Batch> ProbedData::fetch(const BatchRequest& request) {
  if (std::exchange(epoch_, request.epoch) != request.epoch) {
    samples_in_epoch_ = 0;
    probe_.begin_epoch({.size = size(), .shuffles = scenario_.workload.shuffle, .shards = scenario_.trainer.ranks});
  }
  if (probe_.data_ends_before(request.batch)) return std::nullopt;
  probe_.drew(request.batch, request.samples);
  samples_in_epoch_ += std::ssize(request.samples);
  if (samples_in_epoch_ == size() / scenario_.trainer.ranks) probe_.end_epoch();
  std::vector<workloads::Sample> samples = draw(request);
  digest_ = 0;
  for (const workloads::Sample& sample : samples) {
    digest_ = hash_bytes(bytes_of(sample.inputs), hash_bytes(bytes_of(sample.labels), digest_));
  }
  for (const Fault& fault : probe_.degenerations(request.batch)) {
    for (std::int64_t place = 0; place < std::ssize(samples); ++place) {
      if (fault.samples.contains(place)) task_.degenerate(samples[place], fault.how);
    }
  }
  return collate(task_, samples);
}

void ProbedLoop::on_start() {
  const FlatState& flat = trainer_->state();
  const Model& model = trainer_->model();
  probe::Subject subject{.gradients = [this] { return trainer_->gradients(); },
                         .first_moments = by_parameter(flat, flat.first_moment),
                         .ema = by_parameter(flat, flat.ema),
                         .mixes_samples = model.mixes_samples,
                         .patience_count = trainer_->patience_count()};
  for (const Parameter& parameter : model.parameters) subject.parameters.push_back(parameter.tensor);
  const Policy& policy = scenario_.trainer;
  if (policy.precision == Precision::fp16 && policy.scaler) subject.loss_scale = trainer_->loss_scale();
  if (flat.second_moment.defined()) {
    // Adam's step count is state too: it sets the bias correction.
    subject.other_optimizer_state = [this, &flat] {
      return std::vector{flat.second_moment, at::scalar_tensor(trainer_->progress().updates)};
    };
  }
  subject.buffers = [&model] {
    std::vector<at::Tensor> buffers;
    buffers.reserve(model.buffers.size());
    for (const Buffer& buffer : model.buffers) buffers.push_back(buffer.tensor);
    return buffers;
  };
  subject.find_op = [this, &model](std::optional<double> gradient) {
    return find_op_on_model_copy(scenario_, network_.task, model,
                                 {.data = *piece_, .seed = seed_, .gradient = gradient});
  };
  for (const Parameter& parameter : network_.model().parameters)
    subject.model_parameters.push_back({parameter.name, parameter.tensor});
  subject.is_training = [this] { return network_.training; };
  subject.best_metric = [this] { return trainer_->track_record().best_loss; };
  probe_.start(std::move(subject));
}

void ProbedLoop::on_forward(const Batch& piece, std::int64_t first_sample) {
  piece_ = &piece;
  seed_ = at::globalContext().defaultGenerator(trainer_->state().weights.device()).current_seed();
  probe_.begin_forward(first_sample, piece.samples(), piece.units());
}

void ProbedLoop::on_checkpoint_saved(const std::filesystem::path& path) {
  const bool is_best = path == best_checkpoint_path(path.parent_path());
  probe_.file_saved(path, is_best ? history::kSiteOfBest : "regular", [&] {
    TensorFile file = read_safetensors(path);
    std::vector<at::Tensor> tensors{at::scalar_tensor(std::stod(file.metadata.at("loss_scale")))};
    for (auto& [name, tensor] : file.tensors) tensors.push_back(std::move(tensor));
    return tensors;
  });
  probe_.files_tidied();
}

}  // namespace misstep::worker

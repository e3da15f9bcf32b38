// Measuring the validation loss, and counting it toward an early stop.

#include <c10/core/GradMode.h>

#include <cmath>
#include <string>

#include "trainer/trainer.h"

namespace misstep {

bool Trainer::evaluation_is_due() const {
  if (options_.validation == nullptr) return false;
  if (policy_.early_stop && policy_.early_stop->every) return (progress_.window + 1) % *policy_.early_stop->every == 0;
  return timetable_.epoch_of(window_.end) > timetable_.epoch_of(window_.first);
}

bool Trainer::evaluate() {
  observer_.on_evaluation_begin();
  set_training(false);
  double sum = 0;
  std::int64_t units = 0;
  // The ranks take the samples by stride, so each counts once, and none is padded in.
  const std::int64_t size = options_.validation->size();
  for (std::int64_t next = rank(), number = 0; next < size; ++number) {
    std::vector<std::int64_t> samples;
    for (; next < size && std::ssize(samples) < options_.batch_size; next += policy_.ranks) samples.push_back(next);
    const std::optional<Batch> batch = options_.validation->fetch({/*epoch=*/0, number, samples});
    if (!batch) break;
    sum += summed_validation_loss(*batch);
    units += batch->units();
  }
  set_training(true);

  const double own = observer_.on_validation_loss(units > 0 ? sum / static_cast<double>(units) : 0, units);
  const float loss = share_loss(own, units);
  const bool improved = is_best(loss);
  count_evaluation(loss);
  record_.batches_at_evaluation = progress_.batch;
  observer_.on_evaluation_end({loss, improved});
  return improved;
}

/// NaN if not even one sample fits in memory.
double Trainer::summed_validation_loss(const Batch& batch) {
  if (batch.units() == 0) return 0;
  try {
    const c10::NoGradGuard no_graph;
    const at::Device device = flat_.weights.device();
    const Autocast autocast(device.type(), policy_.precision);
    const Policy without_recomputation{.precision = policy_.precision};
    Observer nobody;
    ForwardPass pass(without_recomputation, nobody);
    const at::Tensor loss = loss_of(batch.to(device), pass);
    reset_model();
    observer_.on_host_sync();
    return loss.item<double>() * static_cast<double>(batch.units());
  } catch (const c10::OutOfMemoryError&) {
    if (policy_.oom == Oom::stop) throw;
  }
  reset_model();
  const std::int64_t half = batch.samples() / 2;
  if (half == 0) return NAN;
  const double first = summed_validation_loss(batch.slice(0, half));
  return first + summed_validation_loss(batch.slice(half, batch.samples() - half));
}

void Trainer::set_training(bool training) {
  if (model_.set_training) model_.set_training(training);
}

float Trainer::share_loss(double loss, std::int64_t units) {
  const auto count = static_cast<double>(units);
  const auto [sum, all] =
      sum_over_ranks({loss * count, count}, "validation loss after window " + std::to_string(progress_.window - 1));
  // In fp32, as the losses are, so that the order of the sum does not make a tie an improvement.
  return static_cast<float>(sum / all);
}

bool Trainer::is_best(float loss) const {
  const double min_delta = policy_.early_stop ? policy_.early_stop->min_delta : 0;
  return std::isfinite(loss) && (!record_.best_loss || loss < *record_.best_loss - min_delta);
}

void Trainer::count_evaluation(float loss) {
  if (is_best(loss)) {
    record_.best_loss = loss;
    record_.evaluations_since_best = 0;
  } else {
    ++record_.evaluations_since_best;
  }
}

}  // namespace misstep

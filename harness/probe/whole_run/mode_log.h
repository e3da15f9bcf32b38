#pragma once

#include <cstdint>
#include <optional>

#include "harness/history/events.h"
#include "harness/probe/whole_run/layer_modes.h"

namespace misstep::probe {

/// Looks at the modes of the run's first pass, of its first evaluations, and of the pass after each of those.
class ModeLog {
 public:
  /// One sample has no batch statistics, so a model may treat it otherwise.
  void forward_begins(std::int64_t samples) {
    layers_.reset();
    if (is_due_ && samples > 1) layers_.emplace();
  }

  /// Fills in `mode`'s layers. False if this pass is not one to record.
  bool forward_ended(history::Mode& mode) {
    if (!layers_) return false;
    mode.dropout = layers_->dropout;
    mode.batch_norm = layers_->batch_norm;
    mode.after_evaluation = evaluations_ > 0;
    layers_.reset();
    is_due_ = false;
    return mode.dropout != history::Layers::absent || mode.batch_norm != history::Layers::absent;
  }

  void evaluation_begins() {
    layers_.reset();
    if (++evaluations_ > kEvaluationsSeen) return;
    layers_.emplace();
    is_due_ = true;
  }

  void evaluation_ended(history::Metric& metric) {
    if (!layers_) return;
    metric.dropout = layers_->dropout;
    metric.batch_norm = layers_->batch_norm;
    layers_.reset();
  }

  [[nodiscard]] std::int64_t evaluations() const { return evaluations_; }

 private:
  /// A loop switches alike every time, but for a first evaluation that comes before the training.
  static constexpr std::int64_t kEvaluationsSeen = 3;

  std::optional<LayerModes> layers_;
  std::int64_t evaluations_ = 0;
  bool is_due_ = true;
};

}  // namespace misstep::probe

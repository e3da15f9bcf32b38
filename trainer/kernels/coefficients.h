#pragma once

// Everything in an optimizer step that is the same for many elements, worked out once on the host in double.

#include <cmath>

#include "trainer/kernels/kernels.h"

namespace misstep::kernels {

/// The buffers of an `Update`, with null for those that its optimizer does not use.
struct Buffers {
  float* weights;
  float* gradients;
  float* first_moment;
  float* second_moment;
  float* ema;
  bool keeps_gradients = false;
};

struct AdamWCoefficients {
  bool lerp_from_gradient;
  float lerp_weight;
  float beta2;
  float one_minus_beta2;
  float second_correction;  ///< 1 / sqrt(1 - beta2^step).
  float eps;
};

struct SgdCoefficients {
  bool first_step;
  bool nesterov;
  float momentum;
  float one_minus_dampening;
};

struct StepCoefficients {
  Optimizer optimizer;
  AdamWCoefficients adamw;
  SgdCoefficients sgd;
  float ema_decay;
  float one_minus_ema_decay;
};

struct GroupCoefficients {
  float step_size;  ///< The learning rate, with AdamW's first bias correction.
  float decay;      ///< AdamW: the share of a weight that remains. SGD: the L2 coefficient.
};

inline Buffers buffers_of(const Update& update) {
  const bool adamw = update.optimizer == Optimizer::adamw;
  return {.weights = update.weights,
          .gradients = update.gradients,
          .first_moment = adamw || update.momentum != 0 ? update.first_moment : nullptr,
          .second_moment = adamw ? update.second_moment : nullptr,
          .ema = update.ema,
          .keeps_gradients = update.keeps_gradients};
}

class Coefficients {
 public:
  explicit Coefficients(const Update& update)
      : first_correction_(1 - std::pow(update.beta1, static_cast<double>(update.step))) {
    // torch.lerp starts from the nearer end, which decides both its rounding and whether an Inf becomes a NaN.
    const bool from_gradient = update.beta1 <= 0.5;
    const double second_correction = 1 - std::pow(update.beta2, static_cast<double>(update.step));
    step_ = {.optimizer = update.optimizer,
             .adamw = {.lerp_from_gradient = from_gradient,
                       .lerp_weight = static_cast<float>(from_gradient ? -update.beta1 : 1 - update.beta1),
                       .beta2 = static_cast<float>(update.beta2),
                       .one_minus_beta2 = static_cast<float>(1 - update.beta2),
                       .second_correction = static_cast<float>(1 / std::sqrt(second_correction)),
                       .eps = static_cast<float>(update.eps)},
             .sgd = {.first_step = update.step == 1,
                     .nesterov = update.nesterov,
                     .momentum = static_cast<float>(update.momentum),
                     .one_minus_dampening = static_cast<float>(1 - update.dampening)},
             .ema_decay = static_cast<float>(update.ema_decay),
             .one_minus_ema_decay = static_cast<float>(1 - update.ema_decay)};
  }

  [[nodiscard]] const StepCoefficients& step() const { return step_; }

  [[nodiscard]] GroupCoefficients of(const Group& group) const {
    if (step_.optimizer == Optimizer::sgd) {
      return {static_cast<float>(group.lr), static_cast<float>(group.weight_decay)};
    }
    return {static_cast<float>(group.lr / first_correction_), static_cast<float>(1 - group.lr * group.weight_decay)};
  }

 private:
  double first_correction_;
  StepCoefficients step_{};
};

}  // namespace misstep::kernels

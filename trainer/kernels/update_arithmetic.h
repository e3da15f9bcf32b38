#pragma once

#include <cmath>
#include <cstddef>

#include "trainer/kernels/coefficients.h"
#include "trainer/kernels/host_device.h"

namespace misstep::kernels {

/// What the shared arithmetic needs of a value type besides + - * and /, here for a single float.
struct OneLane {
  using Value = float;
  static MISSTEP_INLINE Value load(const float* from) { return *from; }
  static MISSTEP_INLINE void store(float* to, Value value) { *to = value; }
  static MISSTEP_INLINE Value splat(float value) { return value; }
  static MISSTEP_INLINE Value root(Value value) { return sqrtf(value); }
};

namespace portable {
#include "trainer/kernels/update_arithmetic-inl.h"
}  // namespace portable

/// Whether the arithmetic would turn an element that is zero in every buffer into a NaN. Padding is such an element and
/// must stay zero, so then every element has to go through `update_element`.
MISSTEP_INLINE bool endangers_padding(const StepCoefficients& step, float factor) {
  return !is_finite(factor) || (step.optimizer == Optimizer::adamw && step.adamw.eps == 0);
}

MISSTEP_INLINE bool is_zero_at(const float* buffer, std::size_t index) {
  return buffer == nullptr || buffer[index] == 0;
}

MISSTEP_INLINE void update_element(const Buffers& buffers, const StepCoefficients& step, const GroupCoefficients& group,
                                   float factor, std::size_t index) {
  if (endangers_padding(step, factor) && is_zero_at(buffers.weights, index) && is_zero_at(buffers.gradients, index) &&
      is_zero_at(buffers.first_moment, index) && is_zero_at(buffers.second_moment, index) &&
      is_zero_at(buffers.ema, index)) {
    if (!buffers.keeps_gradients) buffers.gradients[index] = 0;
  } else if (step.optimizer == Optimizer::adamw) {
    portable::update_lanes<OneLane, Optimizer::adamw>(buffers, step, group, factor, index);
  } else {
    portable::update_lanes<OneLane, Optimizer::sgd>(buffers, step, group, factor, index);
  }
}

}  // namespace misstep::kernels

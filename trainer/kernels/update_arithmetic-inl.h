// The optimizer step for one element or one vector of elements, shared by every back end.
//
// There is no include guard and no namespace: Highway's operations inline only into functions that were defined for
// their instruction set, so each of its targets includes a copy. Other code includes update_arithmetic.h.
//
// `Lanes` is a struct like `OneLane` in that header. Every operation is correctly rounded and the build forbids fusing
// them, so that all back ends give the same bits.

template <class Lanes>
struct Element {
  typename Lanes::Value weight;
  typename Lanes::Value gradient;
  typename Lanes::Value first_moment;
  typename Lanes::Value second_moment;
  typename Lanes::Value ema;
};

template <class Lanes>
MISSTEP_INLINE void step_adamw(const AdamWCoefficients& adamw, const GroupCoefficients& group,
                               Element<Lanes>& element) {
  const auto gradient = element.gradient;
  const auto origin = adamw.lerp_from_gradient ? gradient : element.first_moment;
  element.first_moment = origin + Lanes::splat(adamw.lerp_weight) * (gradient - element.first_moment);
  // The small coefficient comes first, as in PyTorch, so that a gradient of 1e20 does not overflow.
  element.second_moment =
      Lanes::splat(adamw.beta2) * element.second_moment + Lanes::splat(adamw.one_minus_beta2) * gradient * gradient;
  const auto denominator =
      Lanes::root(element.second_moment) * Lanes::splat(adamw.second_correction) + Lanes::splat(adamw.eps);
  element.weight =
      Lanes::splat(group.decay) * element.weight - Lanes::splat(group.step_size) * element.first_moment / denominator;
}

template <class Lanes>
MISSTEP_INLINE void step_sgd(const SgdCoefficients& sgd, const GroupCoefficients& group, bool has_momentum,
                             Element<Lanes>& element) {
  auto direction = element.gradient;
  // Adding zero times an infinite weight would make a NaN that PyTorch does not.
  if (group.decay != 0) direction = direction + Lanes::splat(group.decay) * element.weight;
  if (has_momentum) {
    const auto momentum = Lanes::splat(sgd.momentum);
    element.first_moment = sgd.first_step
                               ? direction
                               : momentum * element.first_moment + Lanes::splat(sgd.one_minus_dampening) * direction;
    direction = sgd.nesterov ? direction + momentum * element.first_moment : element.first_moment;
  }
  element.weight = element.weight - Lanes::splat(group.step_size) * direction;
}

/// Steps the elements from `index`, as many as `Lanes` holds, and zeroes their gradients unless those are kept.
template <class Lanes, Optimizer kOptimizer>
MISSTEP_INLINE void update_lanes(const Buffers& buffers, const StepCoefficients& step, const GroupCoefficients& group,
                                 float factor, std::size_t index) {
  constexpr bool kAdamW = kOptimizer == Optimizer::adamw;
  const bool has_first_moment = kAdamW || buffers.first_moment != nullptr;
  const auto zero = Lanes::splat(0);
  Element<Lanes> element{Lanes::load(buffers.weights + index), Lanes::load(buffers.gradients + index), zero, zero,
                         zero};
  if (has_first_moment) element.first_moment = Lanes::load(buffers.first_moment + index);
  if constexpr (kAdamW) element.second_moment = Lanes::load(buffers.second_moment + index);
  if (buffers.ema != nullptr) element.ema = Lanes::load(buffers.ema + index);

  element.gradient = element.gradient * Lanes::splat(factor);
  if constexpr (kAdamW) {
    step_adamw(step.adamw, group, element);
  } else {
    step_sgd(step.sgd, group, has_first_moment, element);
  }

  Lanes::store(buffers.weights + index, element.weight);
  if (!buffers.keeps_gradients) Lanes::store(buffers.gradients + index, zero);
  if (has_first_moment) Lanes::store(buffers.first_moment + index, element.first_moment);
  if constexpr (kAdamW) Lanes::store(buffers.second_moment + index, element.second_moment);
  if (buffers.ema != nullptr) {
    Lanes::store(buffers.ema + index,
                 Lanes::splat(step.ema_decay) * element.ema + Lanes::splat(step.one_minus_ema_decay) * element.weight);
  }
}

#pragma once

// How far rounding alone can part two runs. Each figure is a share of the length of what is compared.

#include <algorithm>
#include <cmath>
#include <optional>

#include "trainer/policy.h"

namespace misstep::compare::tolerance {

constexpr double roundoff(Precision precision) {
  return precision == Precision::bf16 ? 0x1p-8 : precision == Precision::fp16 ? 0x1p-11 : 0x1p-24;
}

/// For gradients at the same weights. They were measured within one roundoff in 16 bits. In fp32 the order of long
/// sums matters more than a single rounding does.
constexpr double gradient(Precision precision) { return std::max(4 * roundoff(precision), 1e-4); }

/// Storing fp32 weights, and sketching them.
inline constexpr double kWeights = 4 * roundoff(Precision::fp32);

/// What a smooth model's gradient moves by, once the weights are `apart`.
constexpr double smooth_drift(double apart) { return 100 * apart; }

/// The share of ReLUs or spikes that switch is in proportion to `apart`, and they add up like noise.
inline double drift(double apart) { return 6 * std::sqrt(apart); }

/// One ReLU that switches moves a small batch's gradient this much, however close the weights are. No more than this
/// is ever called agreement.
inline constexpr double kKink = 0.5;
/// The updates within which the gradients must come together again, for a jump to have been a kink.
inline constexpr int kUpdatesAfterKink = 3;
/// Up to this many times the drift's allowance, a gap with no cause proves nothing: a chaotic run has them too.
inline constexpr double kDoubtful = 5;

/// For what is linear in the gradients.
constexpr double linear(double gradients_apart) { return 1e-5 + 8 * gradients_apart; }
/// Adam divides each element by its own size, so it turns a small error into a whole step wherever the gradient is no
/// larger than that error.
inline double step(double gradients_apart) { return 1e-5 + 8 * std::sqrt(gradients_apart); }
/// Where the true gradient is zero, as for a bias before BatchNorm, Adam follows nothing but the rounding. That shows
/// in the first step after the gradients differ at all, so later steps are held to what was `seen`.
inline double step_of_noise(std::optional<double> seen) { return std::min(0.25, 8 * seen.value_or(1)); }

/// With fewer parameters, a difference lies along a given direction by chance too often to mean anything.
inline constexpr int kManyParameters = 256;

}  // namespace misstep::compare::tolerance

#pragma once

// How far rounding alone can part two runs. Each figure is a share of the length of what is compared.

#include <algorithm>
#include <cmath>
#include <optional>

#include "trainer/policy.h"

namespace misstep::tolerance {

constexpr double roundoff(Precision precision) {
  return precision == Precision::bf16 ? 0x1p-8 : precision == Precision::fp16 ? 0x1p-11 : 0x1p-24;
}

/// An error of one roundoff is allowed so many times over: each run has its own, and a sketch only estimates a length.
inline constexpr double kRoundoffs = 4;
/// In fp32 the order of long sums matters more than a single rounding does.
inline constexpr double kReorderedSums = 1e-4;

/// For gradients at the same weights. They were measured within one roundoff in 16 bits.
constexpr double gradient(Precision precision) { return std::max(kRoundoffs * roundoff(precision), kReorderedSums); }

/// Storing fp32 weights, and sketching them.
inline constexpr double kWeights = kRoundoffs * roundoff(Precision::fp32);

/// Gaps are measured against no less than the first gradient's norm over this, so that the rounding of a gradient that
/// has vanished does not look large.
inline constexpr double kVanishedGradient = 10;
/// Learning rates this close are the same rate, computed in fp32 by one run and in fp64 by the other.
inline constexpr double kSameRate = 1e-6;
/// A gap that has shrunk so many times is accounted for: by a factor that was taken out, or as a kink that has passed.
inline constexpr double kShrunkGap = 4;

/// An allowance for how many times a smooth model's gradient magnifies a change of its weights.
inline constexpr double kConditionNumber = 100;
/// What a smooth model's gradient moves by, once the weights are `apart`.
constexpr double smooth_drift(double apart) { return kConditionNumber * apart; }

/// An allowance, in multiples of the noise's usual size, that noise alone should not exceed.
inline constexpr double kSwitchingMargin = 6;
/// The share of ReLUs or spikes that switch is in proportion to `apart`, and they add up like noise.
inline double drift(double apart) { return kSwitchingMargin * std::sqrt(apart); }

/// One ReLU that switches moves a small batch's gradient this much, however close the weights are. No more than this
/// is ever called agreement.
inline constexpr double kKink = 0.5;
/// The updates within which the gradients must come together again, for a jump to have been a kink.
inline constexpr int kUpdatesAfterKink = 3;
/// Up to this many times the drift's allowance, a gap with no cause proves nothing: a chaotic run has them too.
inline constexpr double kDoubtful = 5;

/// What an optimizer's own fp32 arithmetic adds, even to equal gradients.
inline constexpr double kOptimizerRounding = 1e-5;
/// A step also carries the errors of earlier gradients, so it is allowed so many times the error of one.
inline constexpr double kStepMargin = 8;
/// Steps further apart than this are never put down to noise.
inline constexpr double kNoisiestStep = 0.25;
/// A step shows the noise only if it is so many times the weights' rounding, which is then 1% of it at most.
inline constexpr double kMeasurableStep = 100;

/// For what is linear in the gradients.
constexpr double linear(double gradients_apart) { return kOptimizerRounding + kStepMargin * gradients_apart; }
/// Adam divides each element by its own size, so it turns a small error into a whole step wherever the gradient is no
/// larger than that error.
inline double step(double gradients_apart) { return kOptimizerRounding + kStepMargin * std::sqrt(gradients_apart); }
/// Where the true gradient is zero, as for a bias before BatchNorm, Adam follows nothing but the rounding. That shows
/// in the first step after the gradients differ at all, so later steps are held to what was `seen`.
inline double step_of_noise(std::optional<double> seen) {
  return std::min(kNoisiestStep, kStepMargin * seen.value_or(1));
}

/// The weights' lengths differ by more than rounding could make them, and by most of the distance between them.
constexpr bool differ_in_length(double lengths_apart, double distance, double rounding) {
  return lengths_apart > kRoundoffs * rounding + distance / 2;
}

/// With fewer parameters, a difference lies along a given direction by chance too often to mean anything.
inline constexpr int kManyParameters = 256;

}  // namespace misstep::tolerance

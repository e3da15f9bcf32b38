#pragma once

#include <cmath>
#include <optional>

#include "trainer/policy.h"

namespace misstep::checker {

inline bool has_scaler(const Policy& policy) { return policy.precision == Precision::fp16 && policy.scaler; }

/// Whether an overflow at this scale can be answered with a lower one.
inline bool can_back_off(const Policy& policy, double scale) {
  return has_scaler(policy) && policy.scaler->backoff < 1 && scale > static_cast<float>(policy.scaler->min.value_or(0));
}

/// The declared loss scaler. It starts each step from the scale that was seen, so one wrong step is reported once.
class ScalerModel {
 public:
  explicit ScalerModel(const ScalerPolicy& policy) : policy_(policy), wait_(policy.interval + policy.delay) {}

  double after_clean(double scale) {
    if (--wait_ > 0) return scale;
    wait_ = policy_.interval;
    overflows_ = 0;
    const double grown = times(scale, policy_.growth);
    return std::isinf(grown) && policy_.refuse_infinite ? scale : grown;
  }

  /// Nothing if the run must stop instead.
  std::optional<double> after_overflow(double scale) {
    wait_ = policy_.interval + policy_.delay;
    if (++overflows_ < policy_.hysteresis) return scale;
    const double lower = times(scale, policy_.backoff);
    const double floor = static_cast<float>(policy_.min.value_or(0));
    if (lower >= floor) return lower;
    return policy_.at_min == ScalerPolicy::AtMin::clamp ? std::optional(floor) : std::nullopt;
  }

 private:
  /// The scale is an fp32 number, and overflows and vanishes as one.
  static double times(double scale, double factor) { return static_cast<float>(scale) * static_cast<float>(factor); }

  ScalerPolicy policy_;
  long wait_;           ///< Clean windows until the next growth.
  long overflows_ = 0;  ///< Since the last growth.
};

}  // namespace misstep::checker

#pragma once

// The rules that measure a window against those before it: `spike`, `early_stop` and the back-offs under `protect`.

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <deque>
#include <numeric>
#include <optional>
#include <vector>

#include "trainer/policy.h"

namespace misstep::checker {

class SpikeModel {
 public:
  /// Above which a gradient's norm is a spike. Nothing until there are enough windows, or if their median is zero.
  [[nodiscard]] std::optional<double> limit(const SpikePolicy& policy) const {
    if (std::ssize(norms_) < policy.windows) return std::nullopt;
    std::vector<double> norms(norms_.begin(), norms_.end());
    const auto middle = norms.begin() + std::ssize(norms) / 2;
    std::ranges::nth_element(norms, middle);
    const double lower = norms.size() % 2 == 0 ? *std::max_element(norms.begin(), middle) : *middle;
    return *middle > 0 ? std::optional(policy.factor * std::midpoint(lower, *middle)) : std::nullopt;
  }

  void applied(double norm, const SpikePolicy& policy) {
    norms_.push_back(norm);
    if (std::ssize(norms_) > policy.windows) norms_.pop_front();
  }

 private:
  std::deque<double> norms_;
};

/// `protect` leaves so many overflows in a row to a GradScaler, whatever its scale, before it counts one.
class BackoffAllowance {
 public:
  static constexpr std::int64_t kFromAGoodScale = 8;
  static constexpr std::int64_t kFromTheStart = 64;

  void applied() { left_ = kFromAGoodScale; }

  /// Says whether one was left.
  bool spend() { return left_-- > 0; }

 private:
  std::int64_t left_ = kFromTheStart;
};

class EarlyStopModel {
 public:
  /// Says whether it is the best so far.
  bool evaluated(float loss, double min_delta) {
    const bool is_best = std::isfinite(loss) && loss < best_ - min_delta;
    best_ = is_best ? loss : best_;
    waited_ = is_best ? 0 : waited_ + 1;
    return is_best;
  }

  [[nodiscard]] std::int64_t waited() const { return waited_; }

 private:
  double best_ = HUGE_VAL;
  std::int64_t waited_ = 0;
};

}  // namespace misstep::checker

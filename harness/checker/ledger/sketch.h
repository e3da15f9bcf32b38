#pragma once

#include <algorithm>
#include <cmath>
#include <numeric>
#include <optional>

#include "harness/history/events.h"

namespace misstep::checker {

/// A linear combination of sketches, with a bound on how far rounding may have moved it.
struct Estimate {
  /// Sums of fp32 gradients were measured to agree with their sketches to 4e-7.
  static constexpr double kRounding = 1e-5;

  history::Sketch sketch{};
  double slack = 0;

  Estimate() = default;
  explicit Estimate(const history::Summary& summary, double rounding = kRounding) { add(1, summary, rounding); }

  /// A non-finite summary makes the estimate fit nothing.
  Estimate& add(double factor, const history::Summary& summary, double rounding = kRounding) {
    for (std::size_t i = 0; i < sketch.size(); ++i) sketch[i] += factor * summary.sketch[i];
    slack += summary.finite() ? std::abs(factor) * summary.norm * rounding : std::nan("");
    return *this;
  }

  Estimate& add(const Estimate& other) {
    for (std::size_t i = 0; i < sketch.size(); ++i) sketch[i] += other.sketch[i];
    slack += other.slack;
    return *this;
  }

  /// Whether `seen` is `factor` times this.
  [[nodiscard]] bool fits(const history::Summary& seen, double factor = 1, double rounding = kRounding) const {
    double squares = 0;
    for (std::size_t i = 0; i < sketch.size(); ++i) squares += std::pow(seen.sketch[i] - factor * sketch[i], 2);
    // Below the smallest normal float, rounding is absolute.
    return seen.finite() && std::sqrt(squares) <= std::abs(factor) * slack + seen.norm * rounding + kFloor;
  }

  /// The number c for which `seen` is c times this, if there is one. Only an exact zero gives 0.
  [[nodiscard]] std::optional<double> factor_to(const history::Summary& seen) const {
    const double squares = std::inner_product(sketch.begin(), sketch.end(), sketch.begin(), 0.0);
    if (seen.zero()) return std::sqrt(squares) <= slack ? 1 : 0;
    if (fits(seen)) return 1;
    const double factor = std::inner_product(sketch.begin(), sketch.end(), seen.sketch.begin(), 0.0) / squares;
    return std::isfinite(factor) && fits(seen, factor) ? std::optional(factor) : std::nullopt;
  }

 private:
  static constexpr double kFloor = 1e-40;
};

inline bool nearly_equal(double a, double b, double tolerance) {
  return a == b || (std::isfinite(a - b) && std::abs(a - b) <= tolerance * std::max(std::abs(a), std::abs(b)));
}

}  // namespace misstep::checker

#include "harness/capsule/divergence.h"

#include <algorithm>
#include <cmath>
#include <vector>

namespace misstep::capsule {
namespace {

/// Sound training swings by a factor of ten or so, and a spike is over at once.
constexpr double kLeastGrowth = 1e3;
constexpr std::int64_t kLeastNewHighs = 3;
/// A new high is this much above the last, and noise seldom is.
constexpr double kLeastRise = 1.5;

/// `per_update`: how many of the values one update has.
std::optional<Divergence> growth_in(std::vector<double> values, std::string_view what, double per_update) {
  std::erase_if(values, [](double value) { return !std::isfinite(value) || value == 0; });
  for (double& value : values) value = std::abs(value);
  if (values.empty()) return std::nullopt;
  // The last time that it was as low as it began, by the median of its first tenth.
  std::vector<double> early(values.begin(), values.begin() + (std::ssize(values) / 10) + 1);
  std::ranges::nth_element(early, early.begin() + (std::ssize(early) / 2));
  const double usual = early[early.size() / 2];
  const auto start =
      std::find_if(values.rbegin(), values.rend(), [&](double value) { return value <= usual; }).base() - 1;
  double high = usual;
  std::int64_t new_highs = 0;
  for (auto value = start, last_high = start; value != values.end(); ++value) {
    if (*value < kLeastRise * high) continue;
    high = *value;
    if (new_highs > 0 && static_cast<double>(value - last_high) < per_update) continue;
    ++new_highs;
    last_high = value;
  }
  if (values.back() < kLeastGrowth * usual || new_highs < kLeastNewHighs) return std::nullopt;
  return Divergence{what, *start, values.back(), values.end() - start - 1};
}

}  // namespace

std::optional<Divergence> find_divergence(const Capsule& capsule) {
  // A script's losses are by batch. The trainer library's are by window.
  const double per_update = capsule.producer == Producer::python
                                ? std::floor(static_cast<double>(capsule.batch) /
                                             static_cast<double>(std::max<std::int64_t>(capsule.window, 1)))
                                : 1;
  const auto of_loss = growth_in(capsule.losses, "loss", per_update);
  return of_loss ? of_loss : growth_in(capsule.norms, "gradient norm", per_update);
}

}  // namespace misstep::capsule

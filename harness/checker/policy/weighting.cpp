#include "harness/checker/policy/weighting.h"

#include <algorithm>
#include <cmath>
#include <functional>
#include <map>

#include "harness/checker/ledger/sketch.h"

namespace misstep::checker {
namespace {

constexpr std::size_t kWeightsCompared = 64;
/// Clipping adds a small constant to the norm that it divides by, and may take the norm in half precision.
constexpr double kHandClipTolerance = 0.02;

bool is_in_proportion(const Weights& weights, double tolerance,
                      const std::function<double(int, const Weights::OfBatch&)>& share) {
  std::optional<double> unit;
  return std::ranges::all_of(weights.of_batch, [&](const auto& entry) {
    const double own = share(entry.first.first, entry.second);
    if (own == 0 || entry.second.empty) return entry.second.empty;
    if (!unit) unit = entry.second.weight / own;
    return nearly_equal(entry.second.weight / own, *unit, tolerance);
  });
}

/// The value that more than half of them have.
std::optional<double> majority_of(const std::vector<double>& values, double tolerance) {
  for (const double value : values) {
    const auto alike =
        std::ranges::count_if(values, [&](double other) { return nearly_equal(value, other, tolerance); });
    if (2 * alike > std::ssize(values) && value > 0 && std::isfinite(value)) return value;
  }
  return std::nullopt;
}

}  // namespace

std::optional<WindowWeights> weights_of(const Window& window, double tolerance) {
  const RankWindow& first = window.ranks[0];
  const Weights& weights = first.weights;
  if (!first.applied || !weights.has_gradient() || weights.stale || !weights.linear || !window.in_step())
    return std::nullopt;
  for (const BatchRecord& batch : first.batches) {
    const auto was_lost = [](const Pass& pass) { return pass.contribution && pass.contribution->cleared; };
    if (batch.out_of_memory() || (!weights.of_batch.contains({0, batch.number()}) && !batch.bad() &&
                                  std::ranges::any_of(batch.passes, was_lost)))
      return std::nullopt;
  }
  const Composition& composition = weights.composition;
  WindowWeights found{
      .total = std::abs(weights.total()),
      .norm = first.applied_norm(),
      .shrunk = !composition.clip && composition.since_backward * first.end->multiplier * first.scale < 1 - tolerance,
      .one_term = weights.one_term};
  std::map<int, double> units_of_rank;
  for (const auto& [place, batch] : weights.of_batch) {
    if (batch.empty && batch.weight == 0) continue;
    ++found.batches;
    found.units += batch.weighted_units;
    found.samples += static_cast<double>(batch.samples);
    units_of_rank[place.first] += batch.weighted_units;
    if (found.relative.size() < kWeightsCompared) found.relative.push_back(batch.weight / found.total);
  }
  using Batch = Weights::OfBatch;
  found.fits = {
      is_in_proportion(weights, tolerance, [](int, const Batch&) { return 1.0; }),
      is_in_proportion(weights, tolerance, [](int, const Batch& batch) { return batch.weighted_units; }),
      is_in_proportion(weights, tolerance, [](int, const Batch& batch) { return static_cast<double>(batch.samples); }),
      is_in_proportion(weights, tolerance, [&](int rank, const Batch& batch) {
        return batch.weighted_units / std::max(units_of_rank[rank], 1.0);
      })};
  return found;
}

bool Weighting::has_proportion() const { return std::ranges::count(fits, true) > 0; }

bool Weighting::shares_proportion_with(const WindowWeights& window) const {
  return std::ranges::mismatch(fits, window.fits, [](bool usual, bool own) { return !(usual && own); }).in1 !=
         fits.end();
}

bool Weighting::was_clipped_by_hand(const WindowWeights& window) const {
  return window.shrunk && clip_by_hand && nearly_equal(window.norm, *clip_by_hand, kHandClipTolerance);
}

Weighting infer_weighting(std::span<const WindowWeights> windows, double tolerance) {
  Weighting usual{.windows = std::ssize(windows), .tolerance = tolerance};
  if (windows.empty()) return usual;
  const auto most = [&](const auto& holds) { return 2 * std::ranges::count_if(windows, holds) > usual.windows; };
  for (std::size_t i = 0; i < usual.fits.size(); ++i)
    usual.fits[i] = most([&](const WindowWeights& window) { return window.fits[i]; });
  usual.one_term = most([](const WindowWeights& window) { return window.one_term; });
  usual.mixes_signs = std::ranges::any_of(windows, [](const WindowWeights& window) {
    return std::ranges::any_of(window.relative, [&](double weight) { return weight * window.relative[0] < 0; });
  });
  usual.periodic = windows.size() > 1 && std::ranges::all_of(windows, [&](const WindowWeights& window) {
                     return std::ranges::equal(window.relative, windows[0].relative,
                                               [&](double a, double b) { return nearly_equal(a, b, tolerance); });
                   });

  // Under a clip by hand, the windows whose total is short are those with the largest norm.
  const WindowWeights& largest = *std::ranges::max_element(windows, {}, &WindowWeights::norm);
  const auto [lightest, heaviest] = std::ranges::minmax(windows, {}, &WindowWeights::total);
  if (largest.shrunk && !nearly_equal(lightest.total, heaviest.total, tolerance)) {
    usual.clip_by_hand = largest.norm;
    if (!usual.was_clipped_by_hand(lightest)) usual.clip_by_hand.reset();
  }
  std::vector<double> totals;
  std::vector<double> per_unit;
  for (const WindowWeights& window : windows) {
    if (usual.was_clipped_by_hand(window)) continue;
    totals.push_back(window.total);
    per_unit.push_back(window.total / window.units);
  }
  usual.total = majority_of(totals, tolerance);
  usual.per_unit = majority_of(per_unit, tolerance);
  return usual;
}

double weight_tolerance(const std::optional<history::Start>& start) {
  // Each link of the ledger adds its rounding, and a loop may hold its divisor in half precision.
  constexpr double kFullPrecision = 2e-3;
  constexpr double kHalfPrecision = 0.04;
  return start && start->precision.value_or(Precision::fp32) != Precision::fp32 ? kHalfPrecision : kFullPrecision;
}

}  // namespace misstep::checker

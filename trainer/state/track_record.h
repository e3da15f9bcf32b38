#pragma once

#include <algorithm>
#include <cstdint>
#include <optional>
#include <vector>

#include "trainer/policy.h"

namespace misstep {

/// What later windows and evaluations are measured against. It is the same on every rank.
struct TrackRecord {
  std::vector<double> norms;  ///< Of the last applied windows' gradients, the oldest first.
  std::optional<float> best_loss;
  std::int64_t evaluations_since_best = 0;
  std::int64_t batches_at_evaluation = 0;  ///< At the last one.

  bool operator==(const TrackRecord&) const = default;

  void add_norm(double norm, const SpikePolicy& spike) {
    norms.push_back(norm);
    if (std::ssize(norms) > spike.windows) norms.erase(norms.begin(), norms.end() - spike.windows);
  }

  /// 0, for no limit, until there are enough norms.
  [[nodiscard]] double spike_norm(const SpikePolicy& spike) const {
    if (std::ssize(norms) < spike.windows) return 0;
    std::vector<double> sorted(norms.end() - spike.windows, norms.end());
    std::ranges::sort(sorted);
    return spike.factor * (sorted[(sorted.size() - 1) / 2] + sorted[sorted.size() / 2]) / 2;
  }
};

}  // namespace misstep

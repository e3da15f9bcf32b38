#pragma once

#include <cstdint>
#include <functional>
#include <vector>

#include "harness/scenario/scenario.h"

namespace misstep::workloads {

inline constexpr std::int64_t kIgnored = -100;

/// Every task's samples have these four parts, each of one size throughout the task.
struct Sample {
  std::vector<float> inputs;  ///< A row of features, or a token's number, for each position.
  std::int64_t length = 0;    ///< The positions that are not padding.
  std::vector<std::int64_t> labels;
  std::vector<float> targets;  ///< For a regression.
};

/// A workload's data, synthetic or from a file. A sample depends on the seed and its index alone.
struct Task {
  std::int64_t positions = 0;
  std::int64_t features = 1;  ///< At each position.
  std::int64_t classes = 0;
  bool has_tokens = false;
  bool labels_are_units = true;  ///< Otherwise each sample is one unit.
  double typical_units = 1;
  std::function<Sample(std::int64_t)> training;
  std::function<Sample(std::int64_t)> held_out;
  std::int64_t held_out_samples = 0;

  [[nodiscard]] std::int64_t units(const Sample& sample) const;
  /// Makes a sample extreme, while it stays valid.
  void degenerate(Sample& sample, Degenerate how) const;
};

Task make_task(const Workload& workload, std::uint64_t seed);

}  // namespace misstep::workloads

#pragma once

// A script's evaluations, and the saves that follow them. What depends on the metric shows where two runs differ in it.

#include <cstdint>
#include <optional>
#include <vector>

#include "harness/history/history.h"

namespace misstep::checker {

struct Evaluations {
  /// On the first rank that has any.
  std::vector<history::Metric> metrics;
  bool differ_by_rank = false;
  /// Those that hold weights, of the first rank that saves any.
  std::vector<history::Checkpoint> saves;
  int saving_rank = 0;
  int saving_ranks = 0;
  std::optional<std::int64_t> first_struck;  ///< By a fault, counted from 1.

  /// How often that place in the script saved between this evaluation, counted from 1, and the next.
  [[nodiscard]] std::int64_t saves_after(std::int64_t evaluation, const std::string& site) const;
};

/// Of the run's first few thousand.
Evaluations evaluations_of(const history::History& run);

}  // namespace misstep::checker

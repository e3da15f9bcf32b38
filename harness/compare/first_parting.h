#pragma once

// The first operation at which two runs part by more than noise. docs/compare.md states the rules.

#include <array>
#include <optional>

#include "harness/compare/operations.h"

namespace misstep::compare {

/// As shares of the size of what is compared.
struct Noise {
  double most = 0;   ///< Values that are further apart differ.
  double usual = 0;  ///< Values that are closer show that what went into them did not matter.
};

struct FirstParting {
  /// The operation in each run. One is null if that run has nothing in its place.
  std::array<const Operation*, 2> operations{};
  /// Where the values are first seen to differ, which is later if those cannot be compared. It is the second run's.
  const Operation* shown_at = nullptr;
  double distance = 0;  ///< There. It is NaN if only one run's values are finite.
  bool has_same_batches = false;
};

/// `steps_differ`: the runs are known to end the window with different weights. Nothing if no operation parts.
std::optional<FirstParting> find_first_parting(const Operations& first, const Operations& second, Noise noise,
                                               bool steps_differ);

}  // namespace misstep::compare

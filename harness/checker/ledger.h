#pragma once

// Recovers the weight that each backward pass had in an update.
//
// The probe sketches the accumulated gradient before each backward pass, and that pass's own gradient. The next sketch
// must be a multiple of their sum: 1 if the sum was kept, 0 if it was cleared. Each such link has one unknown, and the
// product of the links that follow a pass is its share of the update. Fitting a whole window at once would fail on
// identical batches and on long windows.

#include <optional>
#include <vector>

#include "harness/checker/window.h"

namespace misstep::checker {

/// What one rank's update was made of.
struct Ledger {
  /// By rank, batch and pass, as in the window: the factor on that pass's mean loss, before clipping.
  std::vector<std::vector<std::vector<double>>> weights;
  /// A rank whose share of the update includes gradient from before the window.
  std::optional<int> stale_rank;
  /// Set if a link did not fit, and then nothing above is known.
  std::optional<Location> broken;

  /// The sum over the batch's passes, which for a split batch is the factor on its whole mean.
  [[nodiscard]] double weight_of(int rank, std::size_t batch) const;
};

/// For each rank: its ledger if it closed the window with a finite gradient and multiplier, and so has one.
std::vector<std::optional<Ledger>> recover_ledgers(const Window& window);

/// The accumulated gradient at the rank's first look at it in the window. Unless that is zero, it is stale.
const history::Summary* opening_gradient(const RankWindow& rank);

}  // namespace misstep::checker

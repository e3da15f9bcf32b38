#pragma once

// The gradient ledger for a loop whose windows are not known: it follows a lane's gradient through the whole run.
//
// Each look at the gradient must be a multiple of the one before (plus a backward pass's own), or of that summed over
// the ranks. Chaining these factors tells which passes the gradient holds at any moment, and with what weight.

#include <optional>
#include <vector>

#include "harness/checker/script/trace.h"

namespace misstep::checker::script {

struct Share {
  int rank = 0;
  std::size_t step = 0;  ///< Of the backward pass, in that rank's lane.
  double factor = 1;
};

/// What a gradient is made of.
struct Content {
  std::vector<Share> shares;
  /// False once a non-finite value, a failed pass or a change that is not linear has hidden the factors.
  bool measured = true;
  bool repaired = false;                  ///< It was non-finite, and the loop made it finite.
  std::optional<std::int64_t> broken_at;  ///< The batch at which a finite gradient changed in an unknown way.
  const history::Clip* clip = nullptr;    ///< The last one. Its own factor is left out of the shares.
  double since_clip = 1;
};

/// Backward passes whose gradient was cleared before any update saw it.
struct Clearing {
  std::int64_t noticed_at = 0;
  std::vector<std::int64_t> batches;
  std::vector<std::size_t> steps;
  history::Source source;
};

struct Flow {
  std::map<std::size_t, Content> of_update;  ///< By step.
  std::vector<Clearing> clearings;
};

/// One for each rank. It points into `trace`.
std::vector<Flow> follow_gradient(const Trace& trace, std::int64_t lane);

}  // namespace misstep::checker::script

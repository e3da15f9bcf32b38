#pragma once

#include <functional>
#include <string>
#include <vector>

#include "harness/explore/generator.h"

namespace misstep::explore {

/// Runs a case, and returns what it failed, if anything.
using FailuresOf = std::function<std::vector<std::string>(const Case&)>;

struct Shrunk {
  Case point;
  std::vector<std::string> failures;  ///< Those of the first case's that are left. Never none.
  int runs = 0;
  bool finished = false;  ///< No smaller case that was tried fails, and all were tried.
};

/// Looks for fewer faults first, then fewer batches, then fewer and smaller settings, in at most `budget` runs.
/// After an interrupt it returns the smallest so far.
Shrunk shrink(const Space& space, const Generator& generator, Shrunk start, int budget, const FailuresOf& failures_of);

}  // namespace misstep::explore

#pragma once

// What a search did, for the terminal and for the JSON report.

#include <optional>
#include <string>

#include "harness/explore/search.h"

namespace misstep::explore {

/// Which faults, places and properties were exercised, and which keys were varied.
std::string describe_coverage(const Space& space, const Exploration& exploration);

/// How the failure was shrunk, and the scenario that is left.
std::string describe_failure(const Space& space, const Failure& failure);

/// An object. `out` is where the failure was written.
std::string account_as_json(const Space& space, const Exploration& exploration, const std::optional<std::string>& out);

}  // namespace misstep::explore

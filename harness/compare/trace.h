#pragma once

// Runs two scripts once more, through the window in which they part, to name the operation.

#include <functional>
#include <string>
#include <vector>

#include "harness/compare/comparison.h"

namespace misstep::compare {

/// Runs a subject to its batch `last`, and gives each rank's log of the operations from batch `first` on.
using LogOperations = std::function<std::vector<std::string>(const Subject&, std::int64_t first, std::int64_t last)>;

/// Of an equivalent pair it traces the first update whose gradients are further apart than plain rounding explains.
/// If the runs do different things there, they are no longer equivalent: different, or inconclusive if only
/// their backward passes do. Throws if a run leaves no log.
void trace_pair(const Subject& first, const Subject& second, const LogOperations& log, Pair& pair);

/// For when `trace_pair` has thrown. An equivalent pair with a gap to trace becomes inconclusive.
void give_up_trace(const Subject& first, const Subject& second, std::string reason, Pair& pair);

}  // namespace misstep::compare

#pragma once

#include "harness/checker/property.h"

namespace misstep::checker {

/// Adds a window to the descriptive part of a result: its row, and the counts of batches, faults and checkpoints.
void tally_window(const Scenario& scenario, const Evidence& evidence, Result& result);

}  // namespace misstep::checker

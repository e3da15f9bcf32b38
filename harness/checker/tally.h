#pragma once

#include "harness/checker/property.h"
#include "harness/scenario/fault_index.h"

namespace misstep::checker {

/// Adds a window to the descriptive part of a result: its row, and the counts of batches, faults and checkpoints.
void tally_window(const Run& run, const FaultIndex& faults, const Window& window, Result& result);

/// Marks as missed the faults that a program's run never came to.
void note_unreached_faults(const Run& run, Result& result);

}  // namespace misstep::checker

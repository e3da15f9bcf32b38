#pragma once

// Brings near the end of an epoch that lies beyond a clean run's budget, with the evaluation and the save that follow.

#include <optional>

#include "harness/checker/policy/clean_run.h"
#include "harness/engine/subjects/program/plan.h"

namespace misstep::engine::program {

/// Nothing if the loop has no data loader with a length, or if its epochs are about as short already.
std::optional<Shortening> shortening_for(const checker::CleanRun& loop);

/// Whether the clean run was cut before it had shown enough epochs, and they can be shortened.
bool needs_shortening(const checker::CleanRun& loop);

/// Of the clean run with shortened epochs.
Budget shortened_budget(const Shortening& shortening, const checker::CleanRun& loop);

}  // namespace misstep::engine::program

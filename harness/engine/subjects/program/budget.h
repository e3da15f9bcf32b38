#pragma once

// How far a scenario's run goes.

#include "harness/checker/policy/clean_run.h"
#include "harness/engine/subjects/program/plan.h"

namespace misstep::engine::program {

/// What a scenario is run as.
enum class RunAs {
  standard_case,  ///< It goes a few windows past its faults, and no outcome is expected of it.
  scenario,       ///< It goes as far as that, and to the program's own end if the clean run got there.
};

Budget budget_for(const Scenario& scenario, RunAs run_as, const checker::CleanRun& loop);

/// Up to the program's own end, if the clean run got there.
Budget whole_run(const checker::CleanRun& loop);

/// Whether the loop can get over it within a few windows.
bool passes(const Fault& fault);

/// Long enough to meet an epoch's end, and a NaN that comes early by itself.
inline constexpr Budget kCleanBudget{
    .batches = 512, .updates = 3, .least_batches = 8, .work = 8, .awaits_moments = true};

}  // namespace misstep::engine::program

#pragma once

#include "harness/checker/result.h"

namespace misstep::checker {

/// Sets the status of a run that has an outcome, and the problems behind it, from what the scenario expects.
void settle_status(const Scenario& scenario, Result& result);

/// The same for a case of `misstep test`, of which no outcome is expected, only that it has no error.
void settle_standard_case(Scenario scenario, Result& result);

}  // namespace misstep::checker

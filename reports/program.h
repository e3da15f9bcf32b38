#pragma once

// The report on a user's program, whose many cases are told as a few findings.

#include <string>
#include <vector>

#include "harness/checker/policy/clean_run.h"
#include "reports/policy.h"
#include "reports/report.h"
#include "reports/terminal.h"

namespace misstep::reports {

/// What the loop was measured to do.
std::string describe_loop(const std::vector<std::string>& command, const checker::CleanRun& loop);

/// What it did about each kind of fault, its policy, each cause once, what was and was not verified, and a summary.
std::string describe_cases(const Report& report, const checker::CleanRun* loop, const PolicyBlock& policy, bool verbose,
                           Style style);

/// Adds "loop", "measured", "findings", "trainer" and "not_tested" to the JSON report. `loop` is null if the program
/// could not be learned.
void add_program_keys(const checker::CleanRun* loop, const PolicyBlock& policy, Report& report);

}  // namespace misstep::reports

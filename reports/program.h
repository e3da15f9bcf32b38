#pragma once

// The report on a user's program, whose many cases are told as a few findings.

#include <string>
#include <vector>

#include "harness/checker/script/loop.h"
#include "reports/report.h"
#include "reports/terminal.h"

namespace misstep::reports {

/// What the loop was measured to do.
std::string describe_loop(const std::vector<std::string>& command, const checker::script::Loop& loop);

/// What it did about each kind of fault, each cause once, and a summary.
std::string describe_cases(const Report& report, bool verbose, Style style);

/// Adds "loop", "measured" and "findings" to the JSON report. `loop` is null if the program could not be learned.
void add_program_keys(const checker::script::Loop* loop, Report& report);

}  // namespace misstep::reports

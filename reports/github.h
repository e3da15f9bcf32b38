#pragma once

// Both do nothing unless the command runs on GitHub Actions.

#include "reports/report.h"

namespace misstep::reports {

/// The runner obeys any line of the log that starts with `::` or holds `##[`, and a scenario's name or a script's error
/// may. From now on, std::cout and std::cerr put a backslash into those.
void defuse_workflow_commands();

/// Prints an annotation for each failure and warning, and adds to the step's summary. A summary that cannot be written
/// costs a message and no more, since nobody asked for it.
void tell_github(const Report& report);

}  // namespace misstep::reports

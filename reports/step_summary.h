#pragma once

#include <string>

#include "reports/report.h"

namespace misstep::reports {

/// The report in GitHub's Markdown, failures first. It says what it left out to stay within about `most_bytes`.
std::string step_summary(const Report& report, std::size_t most_bytes);

/// The lines of the addition "loop", in which `misstep test` says what it measured a script to do.
std::vector<std::string> loop_lines(const Report& report);

}  // namespace misstep::reports

#pragma once

#include <string>

#include "reports/report.h"

namespace misstep::reports {

/// Words carry the status. Colour only supports them.
struct Style {
  bool colour = false;
};

/// One line: the status, the name, and what is worth knowing at a glance.
std::string headline(const Entry& entry, Style style);

/// What happened: each finding with its timeline and usual fix, and the command that runs the scenario again.
std::string story(const Entry& entry, Style style);

std::string summary(const Report& report, Style style);

}  // namespace misstep::reports

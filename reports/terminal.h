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

// The parts of a story.
std::string tell_finding(const Entry& entry, const Finding& finding, Style style);
/// Wraps prose under a label. A command must stay on one line, to be copied.
std::string labelled(std::string_view label, std::string_view text, bool wrap = true);
/// What a program wrote, set off from misstep's own words.
std::string quoted_output(const std::string& output);

}  // namespace misstep::reports

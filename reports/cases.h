#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "reports/report.h"

namespace misstep::reports {

/// A report as a CI system sees it: a list of tests, of which those that did not pass explain the exit code.
struct Case {
  std::string name;
  Status status = Status::inconclusive;
  std::string message;
  std::string story;
  double seconds = 0;
  const Entry* entry = nullptr;  ///< Null if it is no run.
};

/// Each scenario, also one that was interrupted, and then each pair of runs that must be equivalent.
std::vector<Case> cases_of(const Report& report);

/// The order in which people want to read statuses: failures first.
int urgency(Status status);

/// The finding's own advice, or else its property's.
std::string_view fix_for(const Finding& finding);

}  // namespace misstep::reports

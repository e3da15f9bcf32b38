#pragma once

#include <set>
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

/// `misstep test` runs one program under many faults, and most of its cases repeat what an earlier one found.
class Repeats {
 public:
  /// Each is true from the second time that it is asked about the same thing in the same program.
  bool has(const Entry& entry, const Finding& finding);
  bool has(const Case& test);

 private:
  std::set<std::string> seen_;
};

/// The order in which people want to read statuses: failures first.
int urgency(Status status);

/// The finding's own advice, or else its property's.
std::string_view fix_for(const Finding& finding);
std::string_view describe_protection(Protection effect);
/// For a finding with `hidden_by`.
std::string describe_uncovering(const Finding& finding);

}  // namespace misstep::reports

#pragma once

#include <string>
#include <vector>

#include "harness/checker/result.h"
#include "harness/history/history.h"

namespace misstep::checker {

struct CleanRun;

/// Judges a history against its scenario, whatever the subject. The verdict rests on nothing but the runs that the
/// history holds. `clean` saves the work of studying a program's clean run again, and must be of this history's.
/// Throws InputError if the history is damaged or cut off.
Result check(const Scenario& scenario, const history::History& history, const CleanRun* clean = nullptr);

/// Far quicker than `check`. Nothing if the harness itself failed.
std::optional<Outcome> outcome_of(const Scenario& scenario, const history::History& history);

/// The result of a scenario that has no history: nothing is exercised.
Result not_run(const Scenario& scenario, Status status, std::string why);

std::vector<std::string> property_names();

}  // namespace misstep::checker

#pragma once

#include <string>
#include <vector>

#include "harness/checker/result.h"
#include "harness/history/history.h"

namespace misstep::checker {

/// Judges a history against its scenario. `rerun` is a second run of the same scenario, or null.
/// Throws InputError if the history is damaged or cut off.
Result check(const Scenario& scenario, const history::History& history, const history::History* rerun = nullptr);

/// Far quicker than `check`. Nothing if the harness itself failed.
std::optional<Outcome> outcome_of(const Scenario& scenario, const history::History& history);

/// The result of a scenario that has no history: nothing is exercised.
Result not_run(const Scenario& scenario, Status status, std::string why);

std::vector<std::string> property_names();

}  // namespace misstep::checker

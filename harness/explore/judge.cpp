#include "harness/explore/judge.h"

#include <algorithm>
#include <utility>

#include "harness/checker/expectation.h"
#include "harness/support/stopwatch.h"

namespace misstep::explore {
namespace {

bool has_fired(const Result& result, FaultKind kind) {
  return std::ranges::any_of(result.faults,
                             [&](const FaultResult& fault) { return fault.kind == kind && fault.fired > 0; });
}

bool is_outcome_excused(const Result& result, const std::vector<std::string>& excused) {
  // A limit that the model itself does not fit ends the run before the first batch, where it would count as fired.
  const bool withheld = has_fired(result, FaultKind::alloc_failure) ||
                        std::ranges::count(result.faults, FaultKind::memory_limit, &FaultResult::kind) > 0;
  if (result.outcome == Outcome::out_of_memory) return withheld;
  if (result.outcome == Outcome::deadlock) return std::ranges::count(excused, "no-deadlock") > 0;
  return result.outcome == Outcome::crashed &&
         (has_fired(result, FaultKind::rank_kill) || std::ranges::count(excused, "recovers") > 0);
}

}  // namespace

std::vector<std::string> Trial::failures() const {
  std::vector<std::string> names;
  if (result.status != Status::failed) return names;
  for (const PropertyResult& property : result.properties) {
    if (property.verdict == Verdict::violated && std::ranges::count(scenario.expect.violated, property.name) == 0)
      names.push_back(property.name);
  }
  if (names.empty()) names.emplace_back(name_of(*result.outcome));
  return names;
}

Trial run_trial(engine::Runner& runner, Scenario scenario, const std::vector<std::string>& allowed) {
  const Stopwatch watch;
  Result result = runner.run(scenario);
  if (result.status == Status::failed) {
    Expectation& expect = scenario.expect;
    for (const PropertyResult& property : result.properties) {
      if (property.verdict == Verdict::violated && std::ranges::count(allowed, property.name) > 0)
        expect.violated.push_back(property.name);
    }
    if (is_outcome_excused(result, expect.violated)) expect.outcome = result.outcome;
    if (expect.outcome || !expect.violated.empty()) checker::settle_status(scenario, result);
  }
  const auto had_no_target = [](const FaultResult& fault) {
    return fault.kind == FaultKind::nan_activation && fault.fired == 0 && fault.missed;
  };
  if (scenario.program && result.status == Status::inconclusive && std::ranges::any_of(result.faults, had_no_target)) {
    result.status = Status::skipped;
    result.problems = {"the script calls no module whose output could be struck"};
  }
  return {std::move(scenario), std::move(result), watch.seconds()};
}

}  // namespace misstep::explore

#include "harness/checker/expectation.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <set>

#include "harness/checker/property.h"
#include "harness/support/text.h"

namespace misstep::checker {
namespace {

using Problems = std::vector<std::string>;

template <typename Value>
std::string shown(const Value& value) {
  if constexpr (NamedEnum<Value>) {
    return std::string(name_of(value));
  } else if constexpr (std::is_same_v<Value, std::string>) {
    return in_quotes(value);
  } else {
    return fmt::format("{}", value);
  }
}

template <typename Value>
void compare(std::string_view what, const std::optional<Value>& expected, const Value& seen, Problems& problems) {
  if (expected && *expected != seen)
    problems.push_back(fmt::format("{} is {}, expected {}", what, shown(seen), shown(*expected)));
}

void compare_first_nonfinite(const ExpectedNonFinite& expected, const Result& result, Problems& problems) {
  const auto& seen = result.first_nonfinite;
  if (!seen) {
    problems.emplace_back("nothing turned non-finite, and something was expected to");
    return;
  }
  compare("first_nonfinite.rank", expected.rank, seen->rank, problems);
  compare("first_nonfinite.batch", expected.batch, seen->batch, problems);
  compare("first_nonfinite.phase", expected.phase, seen->phase, problems);
  compare("first_nonfinite.module", expected.module, seen->module.value_or(""), problems);
  compare("first_nonfinite.op", expected.op, seen->op.value_or(""), problems);
  compare("first_nonfinite.injected", expected.injected, seen->injected, problems);
}

/// Expectations that only a run that reached its end can be held to.
void compare_ending(const Expectation& expect, const Result& result, Problems& problems) {
  compare("the outcome", expect.outcome, *result.outcome, problems);
  if (!expect.outcome && result.outcome != Outcome::completed && result.outcome != Outcome::stopped) {
    problems.push_back(fmt::format("the outcome is {}, expected completed or stopped", name_of(*result.outcome)));
  }
  if (expect.reason && result.reason.find(*expect.reason) == std::string::npos) {
    compare("the reason", expect.reason, result.reason, problems);
  }
  std::vector<std::int64_t> skipped;
  result.windows.for_each([&](const WindowRow& window) {
    if (expect.skipped && !window.applied) skipped.push_back(window.index);
  });
  compare("the list of skipped windows", expect.skipped, skipped, problems);
  compare("batches_run", expect.batches_run, result.batches_run, problems);
  compare("the final scale", expect.final_scale, result.final_scale.value_or(1), problems);
  compare("the number of refused checkpoints", expect.checkpoints_refused, result.checkpoints_refused, problems);
  if (expect.first_nonfinite) compare_first_nonfinite(*expect.first_nonfinite, result, problems);
  const double accuracy = result.evaluation ? result.evaluation->accuracy : 0;
  if (accuracy < expect.min_accuracy.value_or(0)) {
    problems.push_back(
        fmt::format("the held-out accuracy is {:.4f}, expected at least {}", accuracy, *expect.min_accuracy));
  }
}

Problems find_failures(const Expectation& expect, const Result& result) {
  const bool finished = result.outcome != Outcome::timeout;
  Problems problems;
  for (const PropertyResult& property : result.properties) {
    const bool expected = std::ranges::find(expect.violated, property.name) != expect.violated.end();
    if (property.verdict == Verdict::violated && !expected) {
      problems.push_back(fmt::format("{} was violated", property.name));
    } else if (property.verdict != Verdict::violated && expected && finished) {
      problems.push_back(
          fmt::format("{} was expected to be violated, and is {}", property.name, name_of(property.verdict)));
    }
  }
  if (finished) compare_ending(expect, result, problems);
  return problems;
}

void compare_warnings(const std::vector<std::string>& expected, const Result& result, Problems& problems) {
  std::set<std::string> warned;
  for (const Finding& finding : result.findings) {
    if (finding.severity == Severity::warning) warned.insert(finding.property);
  }
  if (warned == std::set(expected.begin(), expected.end())) return;
  problems.push_back(
      fmt::format("the warnings are [{}], expected [{}]", fmt::join(warned, ", "), fmt::join(expected, ", ")));
}

Problems find_doubts(const Scenario& scenario, const Result& result) {
  Problems doubts;
  if (result.outcome == Outcome::timeout) doubts.push_back("the run timed out: " + result.reason);
  for (const PropertyResult& property : result.properties) {
    if (property.verdict == Verdict::inconclusive)
      doubts.push_back(property.name + " is inconclusive: " + property.doubt);
  }
  for (const FaultResult& fault : result.faults) {
    if (fault.missed)
      doubts.push_back(
          fmt::format("{} did not fire at {}", name_of(fault.kind), describe(*fault.missed)) +
          (scenario.program && fault.fired == 0 && result.outcome != Outcome::completed && !result.reason.empty()
               ? ": the run had ended before (" + result.reason + ")"
               : ""));
  }
  const Program& program = scenario.program;
  if (result.precision && result.precision != scenario.trainer.precision &&
      (!program || program.declares("precision"))) {
    doubts.push_back(
        fmt::format("the model ran in {}, not in {}", name_of(*result.precision), name_of(scenario.trainer.precision)));
  }
  // A program chooses its own device, unless the scenario needs a GPU, which any accelerator is taken for.
  if (result.device && (!program || scenario.device == DeviceKind::cuda) &&
      (*result.device == "cpu") != (scenario.device == DeviceKind::cpu)) {
    doubts.push_back(fmt::format("the model ran on {}, not on {}", *result.device, name_of(scenario.device)));
  }
  return doubts;
}

}  // namespace

void settle_status(const Scenario& scenario, Result& result) {
  result.problems = find_failures(scenario.expect, result);
  if (scenario.program && scenario.expect.warned) compare_warnings(*scenario.expect.warned, result, result.problems);
  const Problems& doubts = result.doubts = find_doubts(scenario, result);
  result.status = !result.problems.empty() ? Status::failed : !doubts.empty() ? Status::inconclusive : Status::passed;
  result.problems.insert(result.problems.end(), doubts.begin(), doubts.end());
}

void settle_standard_case(Scenario scenario, Result& result) {
  // A loop need not survive a lack of memory or a kill. A crash that is its own doing is a finding already.
  if (result.outcome != Outcome::timeout) scenario.expect.outcome = result.outcome;
  settle_status(scenario, result);
  const bool has_no_target = scenario.faults.size() == 1 && scenario.faults[0].kind == FaultKind::nan_activation &&
                             result.faults[0].fired == 0 && result.faults[0].missed && result.faults[0].missed->rank;
  if (!has_no_target) return;
  result.status = Status::skipped;
  result.doubts.clear();
  result.problems = {"the script calls no module with parameters, whose output could be struck"};
}

}  // namespace misstep::checker

#include "harness/checker/checker.h"

#include <algorithm>
#include <functional>
#include <memory>
#include <utility>

#include "harness/checker/expectation.h"
#include "harness/checker/property.h"
#include "harness/checker/tally.h"
#include "harness/checker/window_reader.h"
#include "harness/support/text.h"

namespace misstep::checker {
namespace {

Result blank_result(const Scenario& scenario) {
  Result result{.name = scenario.name};
  for (const Fault& fault : scenario.faults) result.faults.push_back({fault.kind});
  return result;
}

/// Returns the reader, at its end.
WindowReader for_each_window(const Run& run, const history::History& history, const RunEnd& end,
                             const std::function<void(const Evidence&)>& visit) {
  Specification specification(run.scenario, run.calendar);
  WindowReader reader(history, run.scenario, end);
  while (const std::optional<Window> window = reader.next()) {
    const auto& start = reader.first_rank().start();
    const Rulings rulings = specification.rule(*window, start && start->mixes_samples);
    const auto ledgers = recover_ledgers(*window);
    visit({*window, rulings, ledgers});
  }
  return reader;
}

}  // namespace

Result check(const Scenario& scenario, const history::History& history, const history::History* rerun) {
  const RunEnd end = find_run_end(history, scenario.trainer.ranks);
  if (!end.outcome) return not_run(scenario, Status::error, end.reason);

  Result result = blank_result(scenario);
  result.outcome = end.outcome;
  result.reason = end.reason;
  const Resumption resumption = follow_restarts(scenario, history, end, result);

  // Once a resumed run has left the unbroken one, all that it does wrong is an echo of that. The other properties are
  // then judged on the unbroken run.
  const std::optional<history::History> unbroken = resumption.parted ? history.reference() : std::nullopt;
  const RunEnd judged_end = unbroken ? find_run_end(*unbroken, scenario.trainer.ranks) : end;
  const Calendar calendar(scenario);
  const Run run{scenario, scenario.trainer, calendar, judged_end, history, rerun, &resumption};
  std::vector<std::unique_ptr<Check>> checks;
  for (const Property& property : properties()) checks.push_back(property.make(run));
  const auto judge = [&](const Evidence& evidence) {
    for (const auto& check : checks) check->on_window(evidence);
  };

  if (unbroken) for_each_window(run, *unbroken, judged_end, judge);
  const WindowReader reader = for_each_window(run, history, end, [&](const Evidence& evidence) {
    require_resumed(history, evidence.window, result);
    if (!unbroken) judge(evidence);
    tally_window(scenario, evidence, result);
  });
  for (std::size_t i = 0; i < checks.size(); ++i) {
    checks[i]->on_end();
    checks[i]->report(properties()[i].name, result);
  }

  const auto& start = reader.first_rank().start();
  result.evaluation = reader.first_rank().evaluation();
  if (start) result.device = start->device;
  for (const history::Stance& stance : end.stances) {
    if (const auto* last = std::get_if<history::End>(&stance))
      result.peak_bytes = std::max(result.peak_bytes, last->peak_bytes);
  }
  settle_status(scenario, result);
  return result;
}

std::optional<Outcome> outcome_of(const Scenario& scenario, const history::History& history) {
  return find_run_end(history, scenario.trainer.ranks).outcome;
}

Result not_run(const Scenario& scenario, Status status, std::string why) {
  Result result = blank_result(scenario);
  result.status = status;
  result.problems.push_back(std::move(why));
  for (const std::string& name : property_names()) result.properties.push_back({name});
  return result;
}

std::vector<std::string> property_names() { return names_in(properties()); }

}  // namespace misstep::checker

// history -> ledger -> windows -> policy -> specification -> properties -> result

#include "harness/checker/checker.h"

#include <algorithm>
#include <functional>
#include <memory>
#include <utility>

#include "harness/checker/expectation.h"
#include "harness/checker/fixes/fixes.h"
#include "harness/checker/policy/inference.h"
#include "harness/checker/property.h"
#include "harness/checker/reaction.h"
#include "harness/checker/tally.h"
#include "harness/checker/windows/window_reader.h"
#include "harness/support/text.h"

namespace misstep::checker {
namespace {

using history::History;
using Visit = std::function<void(const Evidence&)>;

Result blank_result(const Scenario& scenario) {
  Result result{.name = scenario.name};
  for (const Fault& fault : scenario.faults) result.faults.push_back({fault.kind});
  return result;
}

/// A launcher ends every rank once one has exited with an error, so a program's rank that stops alone stops the run.
void allow_for_launcher(const Scenario& scenario, RunEnd& end) {
  const auto stopped = std::ranges::find_if(end.stances, [](const history::Stance& stance) {
    return std::holds_alternative<history::End>(stance) &&
           std::get<history::End>(stance).ending == history::Ending::stopped;
  });
  if (end.outcome != Outcome::deadlock || stopped == end.stances.end()) return;
  end.stopped_alone = true;
  if (std::ranges::count(scenario.expect.violated, "no-deadlock") > 0) return;
  end.outcome = Outcome::stopped;
  end.rank = static_cast<int>(stopped - end.stances.begin());
  end.reason = std::get<history::End>(*stopped).reason;
}

Reading reading_of(const Run& run, std::int64_t optimizer) {
  Reading reading = run.known.exhaustive ? Reading{} : run.survey.reading(optimizer);
  reading.faults = run.scenario.faults.size();
  const History* traced = run.history.run(history::Role::traced);
  for (int rank = 0; traced != nullptr && rank < traced->ranks(); ++rank) {
    history::Stream stream = traced->stream(rank);
    while (const auto event = stream.next()) {
      const auto* first = std::get_if<history::NonFinite>(&*event);
      if (first != nullptr && first->op) reading.origins[{rank, first->batch}] = *first;
    }
  }
  return reading;
}

void for_each_window(const Run& run, WindowReader& reader, const Visit& visit) {
  Specification specification = run.calendar != nullptr
                                    ? Specification(run.known, *run.calendar)
                                    : Specification(run.known, run.profile, run.survey, run.end.cut);
  while (const std::optional<Window> window = reader.next()) {
    const auto& start = reader.first_rank().start();
    const Rulings rulings = specification.rule(*window, start);
    const std::int64_t first = window->at_start(window->ranks[0]).batch.value_or(run.survey.batches());
    const std::int64_t last = window->at(window->ranks[0]).batch.value_or(run.survey.batches());
    visit({*window, rulings, start, window->poisoned_before() || run.is_echo(first),
           window->poisoned_after() || run.is_echo(last + 1), run.survey.before_faults(last)});
  }
}

/// A scenario that reproduces one bug goes on passing, whatever else its program does wrong over a whole run.
bool judges_whole_run(const Run& run) {
  const Expectation& expect = run.scenario.expect;
  const auto is_named = [&](const Property& property) {
    return property.of_whole_run && (std::ranges::count(expect.violated, property.name) > 0 ||
                                     (expect.warned && std::ranges::count(*expect.warned, property.name) > 0));
  };
  const bool expects_findings = !expect.violated.empty() || expect.warned;
  return run.is_main && (!expects_findings || std::ranges::any_of(properties(), is_named));
}

/// Judges one optimizer's windows, and shows them to `describe`. With an `unbroken` run, it judges that in their place.
void judge(const Run& run, std::int64_t optimizer, const RunEnd& end, const History* unbroken, const Visit& describe,
           Result& result) {
  std::vector<std::unique_ptr<Check>> checks;
  for (const Property& property : properties()) {
    if (property.of_whole_run && !judges_whole_run(run)) continue;
    for (const MakeCheck make : property.checks) checks.push_back(make(run, property.name));
  }
  const auto show = [&](const Evidence& evidence) {
    for (const auto& check : checks) check->see(evidence);
  };
  const Reading reading = reading_of(run, optimizer);
  if (unbroken != nullptr) {
    WindowReader reader(*unbroken, run.end, reading);
    for_each_window(run, reader, show);
  }
  const FaultIndex faults(run.scenario.faults);
  WindowReader reader(run.history, end, reading);
  for_each_window(run, reader, [&](const Evidence& evidence) {
    if (unbroken == nullptr) show(evidence);
    if (run.is_main) tally_window(run, faults, evidence.window, result);
    describe(evidence);
  });
  for (const auto& check : checks) check->finish();
  if (!run.is_main) return;
  result.evaluation = reader.first_rank().evaluation();
  if (const auto& start = reader.first_rank().start()) result.device = start->device;
}

void judge_trainer(const Scenario& scenario, const History& history, const RunEnd& end, Result& result) {
  const Resumption resumption = follow_restarts(scenario, history, end, result);
  // Once a resumed run has left the unbroken one, all that it does wrong is an echo of that. The other properties are
  // then judged on the unbroken run.
  const std::optional<History> unbroken = resumption.parted ? history.reference() : std::nullopt;
  const RunEnd judged_end = unbroken ? find_run_end(*unbroken, scenario.trainer.ranks) : end;
  const KnownPolicy known = known_policy(scenario, nullptr, 0);
  const Calendar calendar(scenario);
  const CleanRun blank;
  Findings findings(known);
  const Run run{scenario, known,     known.values, judged_end,  history,     resumption,
                findings, &calendar, blank,        blank.of(0), blank.survey};
  judge(
      run, 0, end, unbroken ? &*unbroken : nullptr,
      [&](const Evidence& evidence) { require_resumed(history, evidence.window, result); }, result);
  findings.report(result);
}

/// Reports number the first optimizer's windows.
void renumber_windows(Result& result) {
  result.windows.for_each([&](const WindowRow& row) {
    for (Finding& finding : result.findings) {
      if (finding.where.batch >= row.batches.front().batch) finding.where.window = row.index;
    }
  });
}

void judge_program(const Scenario& scenario, const History& history, RunEnd end, const CleanRun& clean,
                   Result& result) {
  allow_for_launcher(scenario, end);
  const Survey survey = survey_run(history, end, scenario.faults, &clean.survey);
  if (survey.left_loop) end.outcome = Outcome::stopped;
  result.outcome = end.outcome;
  result.reason = end.reason;
  const Resumption resumption = compare_resumed_run(scenario, history, survey, clean, result);
  const std::int64_t main = survey.usual_size.begin()->first;
  const KnownPolicy main_policy = known_policy(scenario, &clean, main);
  Findings findings(main_policy, history.header().ignores);
  Inference inference(clean, survey, end);
  Reaction reaction(survey, end);
  for (const auto& [optimizer, size] : survey.usual_size) {
    const KnownPolicy known = known_policy(scenario, &clean, optimizer);
    const Run run{scenario, known, known.values,        end,    history,          resumption, findings,
                  nullptr,  clean, clean.of(optimizer), survey, optimizer == main};
    judge(
        run, optimizer, end, nullptr,
        [&](const Evidence& evidence) {
          reaction.see(evidence, run.is_main);
          if (run.is_main) inference.see(evidence);
        },
        result);
    if (run.is_main) note_unreached_faults(run, result);
  }
  if (const auto& failure = history.header().uncompiled)
    findings.add_not_tested("`torch.compile`, which was turned off because the script fails with it here: " + *failure);
  findings.report(result);
  if (survey.usual_size.size() > 1 || !resumption.flaws.empty()) renumber_windows(result);
  // A framework's own fixes go by one rank's gradient, which is only a shard here.
  if (!survey.sharded) adapt_fixes(history.header().framework.value_or(""), clean.has_scaler, result);
  result.inferred = inference.keys();
  result.cut = end.cut;
  result.redirected = clean.redirected;
  result.precision = clean.batches > 0 ? std::optional(clean.precision) : std::nullopt;
  const auto [behind, ahead] = std::ranges::minmax(survey.ranks, {}, &Survey::Rank::batch_at_last_collective);
  result.ranks_out_of_step = end.cut && behind.batch_at_last_collective != ahead.batch_at_last_collective;
  for (const Finding& finding : result.findings) {
    if (finding.property != "no-deadlock" || finding.severity != Severity::error) continue;
    result.outcome = Outcome::deadlock;
    result.reason = finding.message;
  }
  result.reaction = reaction.describe(result);
}

}  // namespace

Result check(const Scenario& scenario, const History& history, const CleanRun* clean) {
  const RunEnd end = find_run_end(history, scenario.trainer.ranks);
  if (history.header().gave_up) return not_run(scenario, Status::inconclusive, *history.header().gave_up);
  if (!end.outcome) return not_run(scenario, Status::error, end.reason);

  Result result = blank_result(scenario);
  result.outcome = end.outcome;
  result.reason = end.reason;
  if (!scenario.program) {
    judge_trainer(scenario, history, end, result);
  } else if (clean != nullptr) {
    judge_program(scenario, history, end, *clean, result);
  } else {
    judge_program(scenario, history, end, study_clean_run(history), result);
  }
  for (const history::Stance& stance : end.stances) {
    if (const auto* last = std::get_if<history::End>(&stance))
      result.peak_bytes = std::max(result.peak_bytes, last->peak_bytes);
  }
  history.header().standard_case.value_or(false) ? settle_standard_case(scenario, result)
                                                 : settle_status(scenario, result);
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

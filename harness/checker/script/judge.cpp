#include "harness/checker/script/judge.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <set>

#include "harness/checker/checker.h"
#include "harness/checker/expectation.h"
#include "harness/checker/script/rules.h"

namespace misstep::checker::script {
namespace {

/// The keys under `trainer` that the rules compare a program with.
constexpr std::array kJudgedKeys{"preset",   "precision", "accumulation", "ranks",  "clip_norm", "normalise", "tail",
                                 "bad_loss", "bad_grads", "patience",     "scaler", "on_skip",   "schedule"};

/// A loop may also stop by leaving its loop, and exit as if all were well.
Outcome outcome_of_run(const Study& run, const Study& clean) {
  const Trace& trace = run.trace;
  const std::int64_t window = run.main() != nullptr ? run.main()->usual_size : 1;
  const bool left_early = !trace.cut && trace.batches() < clean.trace.batches() &&
                          trace.troubled(trace.batches() - 2 * window, trace.batches());
  return trace.end.outcome == Outcome::completed && left_early ? Outcome::stopped : *trace.end.outcome;
}

std::optional<std::int64_t> find_harm(const Study& run) {
  std::optional<std::int64_t> first;
  for (const Course& course : run.courses) {
    const Span* harmful = poisoning(course);
    for (const Span& span : course.spans) {
      if (harmful != nullptr && span.index >= harmful->index) break;
      const auto has_spike = [&](const RankTrace& rank) {
        for (std::int64_t batch = span.first; batch <= span.last; ++batch) {
          if (rank.find(batch) != nullptr && rank.find(batch)->has_fault(FaultKind::grad_overflow)) return true;
        }
        return false;
      };
      const bool whole =
          span.applied() && span.update->gradient.held.norm * span.update->multiplier() * span.update->end->clip > 1e4;
      if (whole && std::ranges::any_of(run.trace.ranks, has_spike)) harmful = &span;
    }
    if (harmful != nullptr) first = std::min(first.value_or(harmful->last), harmful->last);
  }
  return first;
}

void note_limits(const Case& c, Result& result) {
  if (std::ranges::any_of(c.clean.trace.ranks,
                          [](const RankTrace& rank) { return rank.end.redirected.value_or(false); })) {
    result.redirected = true;
  }
  for (const std::string& key : c.scenario.program.declared) {
    if (key.find('.') != std::string::npos || std::ranges::count(kJudgedKeys, key) > 0) continue;
    result.notes.push_back(fmt::format("trainer.{} is declared, and cannot be checked on a program", key));
  }
}

}  // namespace

bool Case::under_endless_fault() const {
  return std::ranges::any_of(run.trace.ranks, [&](const RankTrace& rank) {
    return std::ranges::any_of(rank.faults, [&](const history::FaultFired& fired) {
      const Fault& fault = scenario.faults[fired.index];
      return fault.batch.listed.empty() && !fault.batch.to && fault.kind != FaultKind::memory_limit;
    });
  });
}

Result judge(const Scenario& scenario, const Study& run, const References& references) {
  if (!run.trace.end.outcome) return not_run(scenario, Status::error, run.trace.end.reason);
  for (const RankTrace& rank : run.trace.ranks) {
    for (const history::FaultFired& fault : rank.faults) {
      if (fault.index >= std::ssize(scenario.faults))
        throw InputError({scenario.name}, "a fault fired that the scenario does not have");
    }
  }
  const Study& clean = references.clean != nullptr ? *references.clean : run;
  Verdicts verdicts;
  const Case c{scenario, run, clean, references, outcome_of_run(run, clean), verdicts, find_harm(run)};
  if (run.main() != nullptr) {
    for (const auto check : {check_weights, check_usage, check_scaling, check_schedule, check_stopping, check_health,
                             check_origin, check_memory, check_repeats}) {
      check(c);
    }
  }
  check_recovery(c);
  check_ranks(c);

  Result result{.name = scenario.name, .outcome = c.outcome, .reason = run.trace.end.reason};
  if (references.resumed != nullptr) {
    result.outcome = references.resumed->trace.end.outcome;
    result.reason = references.resumed->trace.end.reason;
  }
  verdicts.report(result);
  for (const Finding& finding : result.findings) {
    if (finding.property == "no-deadlock") result.outcome = Outcome::deadlock, result.reason = finding.message;
  }
  tally(c, result);
  result.reaction = describe_reaction(c);
  note_limits(c, result);
  settle(scenario, result);
  return result;
}

void settle(Scenario scenario, Result& result) {
  if (!scenario.program.declares("precision") && result.precision) scenario.trainer.precision = *result.precision;
  if (scenario.device == DeviceKind::cpu && result.device == "cuda") scenario.device = DeviceKind::cuda;
  settle_status(scenario, result);
  if (!scenario.expect.warned) return;
  std::set<std::string> warned;
  for (const Finding& finding : result.findings) {
    if (finding.severity == Severity::warning) warned.insert(finding.property);
  }
  if (warned == std::set(scenario.expect.warned->begin(), scenario.expect.warned->end())) return;
  result.status = Status::failed;
  result.problems.push_back(fmt::format("the warnings are [{}], expected [{}]", fmt::join(warned, ", "),
                                        fmt::join(*scenario.expect.warned, ", ")));
}

}  // namespace misstep::checker::script

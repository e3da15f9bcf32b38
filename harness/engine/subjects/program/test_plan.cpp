#include "harness/engine/subjects/program/test_plan.h"

#include <algorithm>

#include "harness/engine/subjects/program/shortening.h"
#include "harness/engine/subjects/program/standard.h"

namespace misstep::engine::program {
namespace {

checker::Shortened account_of(const Subject& subject, const checker::CleanRun* loop) {
  if (loop == nullptr) return {.problem = subject.problem()};
  return {
      subject.shortening()->from, subject.shortening()->to,     loop->batches, std::ssize(loop->evaluations.metrics),
      std::ssize(loop->saves),    loop->epoch || !loop->end.cut};
}

}  // namespace

void TestPlan::learn(const Scenario& base, const std::vector<std::string>& named, bool can_resume) {
  Scenario scenario = base;
  scenario.program.shorten = false;
  subject = Subject::of(scenario);
  cases = {kCleanCase};
  const checker::CleanRun* whole = subject->learn();
  if (whole == nullptr) return;
  loop = *whole;

  const bool is_named = std::ranges::any_of(named, [](const std::string& name) { return name.ends_with(kShortened); });
  const checker::CleanRun* short_loop = nullptr;
  if (is_named || (named.empty() && needs_shortening(*whole))) {
    scenario.program.shorten = true;
    shortened = Subject::of(scenario);
    short_loop = shortened->learn();
    loop->shortened = account_of(*shortened, short_loop);
  }
  if (!named.empty()) {
    cases = named;
    return;
  }
  const bool resumes_when_short =
      can_resume && whole->saves.empty() && short_loop != nullptr && !short_loop->saves.empty();
  cases = standard_cases(*whole, can_resume && !resumes_when_short);
  if (can_resume && base.program.against_ranks) std::ranges::copy(resharded_cases(*whole), std::back_inserter(cases));
  if (short_loop != nullptr)
    std::ranges::copy(shortened_cases(*short_loop, resumes_when_short), std::back_inserter(cases));
}

void set_beside_unshortened(Result& result, const std::vector<Finding>& whole, bool asked_for) {
  std::erase_if(result.findings, [&](const Finding& finding) {
    return std::ranges::any_of(whole, [&](const Finding& other) {
      return other.property == finding.property && other.cause == finding.cause;
    });
  });
  const bool resumes = std::ranges::any_of(result.faults, relaunches, &FaultResult::kind);
  if (result.status != Status::inconclusive || asked_for || resumes) return;
  result.status = Status::skipped;
  result.doubts.clear();
  for (PropertyResult& property : result.properties) {
    if (property.verdict == Verdict::inconclusive) property = {property.name};
  }
}

}  // namespace misstep::engine::program

#include "reports/cases.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <array>

#include "harness/checker/property.h"
#include "harness/support/text.h"
#include "reports/side_by_side.h"
#include "reports/terminal.h"

namespace misstep::reports {
namespace {

Status status_in(const Report& report, const Result& result) {
  if (report.comparisons.empty() || result.status != Status::failed) return result.status;
  return result.outcome == Outcome::timeout ? Status::inconclusive : Status::passed;
}

}  // namespace

std::vector<Case> cases_of(const Report& report) {
  std::vector<Case> cases;
  cases.reserve(report.entries.size());
  for (const Entry& entry : report.entries) {
    cases.push_back({entry.result.name, status_in(report, entry.result),
                     fmt::to_string(fmt::join(entry.result.problems, "; ")), story(entry, Style{}), entry.seconds,
                     &entry});
  }
  for (const std::string& name : report.unfinished) {
    const Entry entry{.result = {.name = name, .status = Status::inconclusive, .problems = {"interrupted"}}};
    cases.push_back({name, Status::inconclusive, "interrupted", story(entry, Style{})});
  }
  if (!report.must_be_equivalent) return cases;
  // In the order of Likeness.
  constexpr std::array kStatuses{Status::passed, Status::failed, Status::inconclusive};
  for (const compare::Comparison& comparison : report.comparisons) {
    for (std::size_t i = 0; i < comparison.pairs.size(); ++i) {
      const auto name = [&](std::size_t run) { return report.entries[comparison.runs[run].entry].result.name; };
      const std::string text = describe_pair(comparison, i);
      const std::string trace = describe_trace(comparison.pairs[i]);
      cases.push_back(
          {fmt::format("{} is equivalent to {}", name(i + 1), name(0)),
           kStatuses[static_cast<std::size_t>(comparison.pairs[i].verdict)], text,
           wrapped(printable(text), 0) + '\n' + (trace.empty() ? "" : wrapped(printable(trace), 0) + '\n')});
    }
  }
  return cases;
}

bool Repeats::has(const Entry& entry, const Finding& finding) {
  const Program& program = entry.scenario.program;
  const std::string what = fmt::format("{} {} {}", finding.property, finding.cause, name_of(finding.severity));
  return program && !seen_.insert(fmt::format("{} {} {}", program.directory, program.command, what)).second;
}

bool Repeats::has(const Case& test) {
  if (test.entry == nullptr || !test.entry->scenario.program) return false;
  const Program& program = test.entry->scenario.program;
  return !seen_.insert(fmt::format("{} {} {}", program.directory, program.command, test.message)).second;
}

int urgency(Status status) {
  // In the order of Status.
  constexpr std::array kPlaces{4, 0, 2, 3, 1};
  return kPlaces[static_cast<std::size_t>(status)];
}

std::string_view fix_for(const Finding& finding) {
  const auto properties = checker::properties();
  const auto property = std::ranges::find(properties, finding.property, &checker::Property::name);
  return finding.fix.empty() && property != properties.end() ? property->fix : finding.fix;
}

std::string_view describe_protection(Protection effect) {
  // In the order of Protection.
  constexpr std::array kWords{"`misstep protect` cures it",
                              "under `misstep protect` the run survives it, and it stays as a warning",
                              "`misstep protect` does not cure it"};
  return kWords[static_cast<std::size_t>(effect)];
}

std::string describe_uncovering(const Finding& finding) {
  return fmt::format("this {} is new, and fails nothing: the baseline's worse error[{}] hid it",
                     name_of(finding.severity), finding.hidden_by);
}

}  // namespace misstep::reports

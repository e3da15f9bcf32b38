#include "reports/program.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <set>
#include <tuple>
#include <utility>

#include "harness/checker/description.h"
#include "harness/checker/harm.h"
#include "harness/support/json_writer.h"
#include "harness/support/text.h"
#include "reports/cases.h"
#include "reports/coverage.h"

namespace misstep::reports {
namespace {

/// One cause, at the first case that showed it.
struct Shown {
  const Entry* entry;
  const Finding* finding;
  std::vector<std::string> cases;
};

/// What fails the command comes first, and what the baseline has comes last. Within those, what goes wrong in every
/// run comes before what waits for a fault.
auto rank_of(const Shown& shown) {
  const Finding& finding = *shown.finding;
  return std::tuple(finding.known, finding.known && finding.hidden_by.empty(), finding.severity,
                    !shown.entry->scenario.faults.empty(), checker::harm_of(finding.property, finding.cause).place);
}

/// In order of harm.
std::vector<Shown> distinct_findings(const Report& report) {
  std::vector<Shown> all;
  for (const Entry& entry : report.entries) {
    for (const Finding& finding : entry.result.findings) {
      auto same = std::ranges::find_if(all, [&](const Shown& shown) {
        return shown.finding->property == finding.property && shown.finding->cause == finding.cause;
      });
      if (same == all.end()) same = all.insert(all.end(), {&entry, &finding});
      if (rank_of({&entry, &finding}) < rank_of(*same)) *same = {&entry, &finding, same->cases};
      same->cases.push_back(entry.result.name);
    }
  }
  std::ranges::stable_sort(all, {}, rank_of);
  return all;
}

/// Such as "on nan_loss, nan_grad it skips the window". A kind that is answered in several ways is told by its cases.
std::vector<std::string> reactions_of(const Report& report) {
  const auto kind_of = [](const Entry& entry) {
    const Fault& fault = entry.scenario.faults[0];
    const bool is_burst = fault.batch.listed.empty() && fault.batch.to > fault.batch.from;
    return fmt::format("{}{}",
                       fault.batch.endless() ? "endless "
                       : fault.lasting       ? "lasting "
                       : is_burst            ? "repeated "
                                             : "",
                       name_of(fault.kind));
  };
  std::vector<const Entry*> told;
  for (const Entry& entry : report.entries) {
    if (entry.scenario.faults.size() == 1 && !entry.result.reaction.empty()) told.push_back(&entry);
  }
  std::vector<std::pair<std::string, std::vector<std::string>>> groups;
  std::set<std::pair<std::string, std::string>> seen;
  for (const Entry* entry : told) {
    const std::string kind = kind_of(*entry);
    const std::string& reaction = entry->result.reaction;
    if (!seen.emplace(kind, reaction).second) continue;
    const bool varies = std::ranges::any_of(
        told, [&](const Entry* other) { return kind_of(*other) == kind && other->result.reaction != reaction; });
    auto group = std::ranges::find(groups, reaction, &decltype(groups)::value_type::first);
    if (group == groups.end()) group = groups.insert(groups.end(), {reaction, {}});
    group->second.push_back(varies ? entry->result.name : kind);
  }
  std::vector<std::string> lines;
  lines.reserve(groups.size());
  for (const auto& [reaction, kinds] : groups)
    lines.push_back(fmt::format("faults: on {} it {}", fmt::join(kinds, ", "), reaction));
  return lines;
}

std::string as_table(const std::vector<std::string>& lines) {
  std::string text;
  std::string last_label;
  for (const std::string& line : lines) {
    const std::string label = line.substr(0, line.find(' '));
    text += fmt::format("  {:<11}{}\n", std::exchange(last_label, label) == label ? "" : label,
                        wrapped(printable(line.substr(label.size() + 1)), 13));
  }
  return text;
}

std::string tell(const Shown& shown, std::size_t cases, Style style, std::set<std::string>& told_code) {
  Finding finding = *shown.finding;
  if (!finding.fix_code.empty() && !told_code.insert(finding.fix_code).second) finding.fix_code = "# As above.";
  std::string text = "\n" + tell_finding(*shown.entry, finding, style);
  const std::size_t others = shown.cases.size() - 1;
  const bool needs_no_fault = shown.entry->scenario.faults.empty();
  text +=
      labelled("case:", needs_no_fault ? "with no fault"
                        : others == 0  ? shown.entry->result.name
                                       : fmt::format("{}, and {} more of {}", shown.entry->result.name, others, cases));
  if (shown.finding->cause == "crash") text += quoted_output(shown.entry->result.output);
  return text + labelled("replay:", shown.entry->replay, /*wrap=*/false);
}

/// Why cases have no verdict, each reason once.
std::string tell_doubts(const Report& report) {
  std::string text;
  std::set<std::string> told;
  for (const Entry& entry : report.entries) {
    const Result& result = entry.result;
    for (const std::string& note : result.notes) text += told.insert(note).second ? "\n" + labelled("note:", note) : "";
    const bool has_no_run = !result.outcome && result.status != Status::skipped;
    for (const std::string& problem : has_no_run ? result.problems : result.doubts) {
      if (!told.insert(problem.substr(0, problem.find_first_of("0123456789"))).second) continue;
      text += fmt::format(
          "\n{}\n",
          wrapped(fmt::format("{}: {}", result.status == Status::error ? "error" : "inconclusive", printable(problem)),
                  2));
      text += quoted_output(result.output);
      if (!entry.scenario.faults.empty()) text += labelled("replay:", entry.replay, /*wrap=*/false);
    }
  }
  return text;
}

}  // namespace

std::string describe_loop(const std::vector<std::string>& command, const checker::CleanRun& loop) {
  std::vector<std::string> words;
  std::ranges::transform(command, std::back_inserter(words), shell_word);
  return fmt::format("{}, as measured over {} {}:\n{}", printable(fmt::format("{}", fmt::join(words, " "))),
                     loop.end.cut ? "its first" : "all of its", counted(loop.batches, "batch", "batches"),
                     as_table(checker::describe_clean_run(loop)));
}

std::string describe_cases(const Report& report, const checker::CleanRun* loop, const PolicyBlock& policy, bool verbose,
                           Style style) {
  std::string text = as_table(reactions_of(report));
  if (!policy.empty())
    text += "\n  the inferred policy, to declare in a scenario:\n" + trainer_block(policy, /*indent=*/4);
  if (verbose) text += '\n';
  for (const Entry& entry : report.entries) text += verbose ? headline(entry, style) : "";
  std::int64_t errors = 0;
  std::int64_t warnings = 0;
  std::int64_t known = 0;
  std::set<std::string> told_code;
  for (const Shown& shown : distinct_findings(report)) {
    ++(shown.finding->known ? known : shown.finding->severity == Severity::error ? errors : warnings);
    if (!shown.finding->known || !shown.finding->hidden_by.empty() || verbose)
      text += tell(shown, report.entries.size(), style, told_code);
  }
  text += tell_doubts(report) + '\n';
  if (loop != nullptr) text += tell_coverage(evidence_of(report), not_tested_in(report, *loop)) + '\n';
  if (std::ranges::any_of(report.entries, [](const Entry& entry) { return entry.result.outcome.has_value(); })) {
    text += fmt::format("{}, {}{}; cases: ", counted(errors, "error"), counted(warnings, "warning"),
                        known > 0 ? fmt::format(", {} known from the baseline", known) : "");
  }
  return text + summary(report, style);
}

void add_program_keys(const checker::CleanRun* loop, const PolicyBlock& policy, Report& report) {
  JsonWriter json;
  std::vector<std::string> lines = loop != nullptr ? checker::describe_clean_run(*loop) : std::vector<std::string>{};
  std::ranges::copy(reactions_of(report), std::back_inserter(lines));
  json.value(lines);
  report.additions.emplace_back("loop", json.take());

  JsonWriter findings;
  findings.array(distinct_findings(report), [&](const Shown& shown) {
    findings.object([&] {
      write_finding(findings, *shown.finding);
      findings.field("cases", shown.cases);
      findings.field("replay", shown.entry->replay);
    });
  });
  report.additions.emplace_back("findings", findings.take());
  if (loop == nullptr) return;

  JsonWriter measured;
  measured.object([&] {
    measured.field("ranks", loop->ranks);
    measured.field("batches", loop->batches);
    measured.field("accumulation", loop->window);
    measured.field("epoch", loop->epoch);
    measured.field("optimizers", loop->optimizers.size());
    measured.field("scaler", loop->has_scaler);
    measured.field("redirected", loop->redirected);
    if (const auto& start = loop->main().start; start && start->layout) measured.field("layout", *start->layout);
    if (const auto& start = loop->main().start; start && start->compiler) measured.field("compiler", *start->compiler);
    if (!loop->shortened || !loop->shortened->problem.empty()) return;
    measured.key("shortened").object([&] {
      measured.field("from", loop->shortened->from);
      measured.field("to", loop->shortened->to);
    });
  });
  report.additions.emplace_back("measured", measured.take());
  report.additions.emplace_back("trainer", nested_json(policy));
  JsonWriter not_tested;
  not_tested.value(not_tested_in(report, *loop));
  report.additions.emplace_back("not_tested", not_tested.take());
}

}  // namespace misstep::reports

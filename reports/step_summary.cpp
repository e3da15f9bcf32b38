#include "reports/step_summary.h"

#include <fmt/format.h>

#include <algorithm>
#include <nlohmann/json.hpp>
#include <vector>

#include "harness/support/text.h"
#include "reports/cases.h"
#include "reports/markdown.h"
#include "reports/side_by_side.h"
#include "reports/terminal.h"

namespace misstep::reports {
namespace {

/// Whether the case's story tells of a failure or a warning that no story before it did.
bool is_news(const Case& test, Repeats& repeats) {
  if (test.status == Status::skipped) return false;
  const bool failed = test.status != Status::passed;
  bool news = failed && !repeats.has(test);
  if (test.entry == nullptr) return news;
  for (const Finding& finding : test.entry->result.findings) {
    const bool counts = !finding.known && (failed || finding.severity == Severity::warning);
    if (counts && !repeats.has(*test.entry, finding)) news = true;
  }
  return news;
}

std::string told_in_full(const Case& test) {
  const std::string_view word = test.status == Status::passed ? "warning" : name_of(test.status);
  // Markdown stays out of an HTML block up to its first blank line, and out of a <pre> that follows one up to its end.
  return fmt::format("<details{}><summary><b>{}</b>: {}</summary>\n\n<pre>{}</pre>\n\n</details>\n\n",
                     test.status == Status::failed ? " open" : "", word, markup_text(test.name),
                     markup_text(test.story, /*keep_newlines=*/true));
}

std::vector<std::string> comparison_blocks(const Report& report) {
  if (report.comparisons.size() > 1) return {markdown_table(grid_table(report)) + '\n'};
  const compare::Comparison& only = report.comparisons.front();
  std::vector<std::string> blocks;
  blocks.reserve(only.pairs.size() + 2);
  for (std::size_t i = 0; i < only.pairs.size(); ++i) {
    blocks.push_back(
        fmt::format("**{}**: {}\n\n", name_of(only.pairs[i].verdict), markdown_text(describe_pair(only, i))));
  }
  blocks.push_back(markdown_table(results_table(report, only)) + '\n');
  if (!only.settings.empty()) blocks.push_back(markdown_table(settings_table(only)) + '\n');
  return blocks;
}

std::string list_of_all(const std::vector<Case>& cases) {
  Table table{{"status", "scenario", "outcome", "seconds"}};
  for (const Case& test : cases) {
    const bool ran = test.entry != nullptr && test.entry->result.outcome;
    const std::string outcome(ran ? name_of(*test.entry->result.outcome) : "");
    table.push_back({std::string(name_of(test.status)), test.name, outcome, fmt::format("{:.2f}", test.seconds)});
  }
  return fmt::format("<details><summary>{}</summary>\n\n{}\n</details>\n\n", counted(std::ssize(cases), "scenario"),
                     markdown_table(table));
}

}  // namespace

std::vector<std::string> loop_lines(const Report& report) {
  std::vector<std::string> lines;
  for (const auto& [key, value] : report.additions) {
    if (key != "loop") continue;
    for (const nlohmann::json& line : nlohmann::json::parse(value)) {
      if (line.is_string()) lines.push_back(line.get<std::string>());
    }
  }
  return lines;
}

std::string step_summary(const Report& report, std::size_t most_bytes) {
  const bool compares = !report.comparisons.empty();
  std::vector<std::string> blocks = compares ? comparison_blocks(report) : std::vector<std::string>{};
  std::string loop;
  for (const std::string& line : loop_lines(report)) loop += markup_text(line) + '\n';
  if (!loop.empty()) blocks.push_back("<pre>" + loop + "</pre>\n\n");

  std::vector<Case> cases = cases_of(report);
  std::ranges::stable_sort(cases, {}, [](const Case& test) { return urgency(test.status); });
  Repeats repeats;
  for (const Case& test : cases) {
    const bool is_pair = test.entry == nullptr && report.comparisons.size() == 1;
    if (!is_pair && is_news(test, repeats)) blocks.push_back(told_in_full(test));
  }
  if (!compares && !cases.empty()) blocks.push_back(list_of_all(cases));

  std::string text = compares ? fmt::format("### misstep: {}\n\n", verdict_title(report))
                              : fmt::format("### misstep: {}\n", summary(report, Style{}));
  std::int64_t left_out = 0;
  for (const std::string& block : blocks) {
    const bool fits = text.size() + block.size() <= most_bytes;
    text += fits ? block : "";
    left_out += fits ? 0 : 1;
  }
  if (left_out > 0) text += fmt::format("{} did not fit here. `--html` shows all.\n\n", counted(left_out, "more part"));
  return text;
}

}  // namespace misstep::reports

#include "reports/terminal.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <sstream>

#include "harness/support/text.h"
#include "reports/cases.h"
#include "reports/coverage.h"
#include "reports/timeline.h"

namespace misstep::reports {
namespace {

constexpr int kRed = 31;
constexpr int kGreen = 32;
constexpr int kYellow = 33;

std::string painted(std::string_view text, int colour, Style style) {
  return style.colour ? fmt::format("\x1b[1;{}m{}\x1b[0m", colour, text) : std::string(text);
}

std::string describe_run(const Result& result) {
  std::string text =
      fmt::format("{}{} after {}; {} of {} applied", result.cut ? "ended by misstep" : name_of(*result.outcome),
                  result.reason.empty() || result.outcome == Outcome::deadlock ? "" : " (" + result.reason + ")",
                  counted(result.batches_run, "batch", "batches"), result.windows.applied(),
                  counted(result.windows.size(), "window"));
  if (result.precision == Precision::fp16 && result.final_scale)
    text += fmt::format("; final scale {:g}", *result.final_scale);
  text += "; peak " + byte_size(result.peak_bytes);
  if (result.checkpoints_saved + result.checkpoints_refused > 0) {
    text += fmt::format("; {} saved, {} refused", counted(result.checkpoints_saved, "checkpoint"),
                        result.checkpoints_refused);
  }
  if (result.evaluation) text += fmt::format("; held-out accuracy {:.1f}%", 100 * result.evaluation->accuracy);
  return text;
}

std::string describe_restart(const Restart& restart) {
  return fmt::format("{} batch {}; {}",
                     restart.kind == FaultKind::preempt ? "preempted before"
                     : restart.during == During::save   ? "killed in a save after"
                                                        : "killed before",
                     restart.batch,
                     restart.resumed_at ? fmt::format("resumed at window {}, with {} rolled back", *restart.resumed_at,
                                                      counted(restart.batches_lost, "batch", "batches"))
                                        : "could not resume");
}

std::string describe_first(const FirstNonFinite& first) {
  return fmt::format("first non-finite value in batch {}, rank {}, {}{}{}{} ({})", first.batch, first.rank,
                     name_of(first.phase), first.module ? " of " + *first.module : "",
                     first.op ? ", from " + *first.op : "", first.source ? " at " + *first.source : "",
                     first.injected ? "injected" : "arose by itself");
}

}  // namespace

std::string labelled(std::string_view label, std::string_view text, bool wrap) {
  const std::string safe = printable(text);
  return fmt::format("  {:<9}{}\n", label, wrap ? wrapped(safe, 11) : safe);
}

std::string tell_finding(const Entry& entry, const Finding& finding, Style style) {
  const auto& violated = entry.scenario.expect.violated;
  const bool is_error = finding.severity == Severity::error;
  const bool expected = is_error && std::ranges::find(violated, finding.property) != violated.end();
  const std::string title = fmt::format("{}[{}]",
                                        expected                     ? "expected"
                                        : !finding.hidden_by.empty() ? "uncovered"
                                        : finding.known              ? "known"
                                                                     : name_of(finding.severity),
                                        finding.property);
  const std::string again =
      finding.occurrences > 1 ? fmt::format(" (and {} more like it)", finding.occurrences - 1) : "";
  const std::string line = wrapped(title + ": " + printable(finding.message) + again, 4);
  std::string text = "  " + painted(title, is_error && !expected && !finding.known ? kRed : kYellow, style) +
                     line.substr(title.size()) + "\n";
  if (!finding.source.empty()) text += labelled("at:", finding.source, /*wrap=*/false);
  if (!finding.library.empty()) text += labelled("library:", finding.library, /*wrap=*/false);
  text += timeline(entry.result, finding.where);
  if (!fix_for(finding).empty()) text += labelled("fix:", fix_for(finding));
  std::istringstream code(finding.fix_code);
  for (std::string row; std::getline(code, row);) text += row.empty() ? "\n" : labelled("", "  " + row, /*wrap=*/false);
  if (finding.protect) text += labelled("protect:", describe_protection(*finding.protect));
  return finding.hidden_by.empty() ? text : text + labelled("note:", describe_uncovering(finding));
}

std::string quoted_output(const std::string& output) {
  std::string text;
  std::istringstream lines(output);
  for (std::string line; std::getline(lines, line);) text += "  | " + printable(line) + '\n';
  return text;
}

std::string headline(const Entry& entry, Style style) {
  // In the order of Status.
  constexpr std::array kWords{"PASS", "FAIL", "INCONCLUSIVE", "SKIP", "ERROR"};
  constexpr std::array kColours{kGreen, kRed, kYellow, kYellow, kRed};
  const Result& result = entry.result;
  const auto status = static_cast<std::size_t>(result.status);

  std::vector<std::string> notes;
  if (result.outcome && result.outcome != Outcome::completed) notes.emplace_back(name_of(*result.outcome));
  for (const PropertyResult& property : result.properties) {
    if (property.verdict == Verdict::violated) notes.push_back(property.name);
  }
  std::string note = fmt::format("{}", fmt::join(notes, ", "));
  const auto warnings = std::ranges::count(result.findings, Severity::warning, &Finding::severity);
  if (result.status == Status::passed && std::ssize(result.findings) > warnings) note = "as expected: " + note;
  if (warnings > 0) note += (note.empty() ? "" : ", ") + counted(warnings, "warning");
  if (result.status == Status::skipped) note = result.problems.front();
  return fmt::format("{} {:6.2f} s  {}{}\n", painted(kWords[status], kColours[status], style), entry.seconds,
                     printable(result.name), note.empty() ? "" : "  (" + note + ")");
}

std::string story(const Entry& entry, Style style) {
  const Result& result = entry.result;
  std::string text;
  if (!entry.scenario.about.empty()) text += labelled("about:", entry.scenario.about);
  for (const Finding& finding : result.findings) text += tell_finding(entry, finding, style);
  for (const std::string& problem : result.problems) {
    // A finding has told of each violation already.
    if (!problem.ends_with(" was violated")) text += labelled("problem:", problem);
  }
  text += quoted_output(result.output);
  for (const std::string& note : result.notes) text += labelled("note:", note);
  if (result.redirected) text += labelled("note:", "the script was redirected from CUDA to the CPU");
  for (const Restart& restart : result.restarts) text += labelled("restart:", describe_restart(restart));
  if (result.first_nonfinite) text += labelled("origin:", describe_first(*result.first_nonfinite));
  if (result.outcome) text += labelled("run:", describe_run(result));
  if (result.outcome) text += tell_coverage(evidence_of(result), not_tested_in(result));
  if (!entry.replay.empty()) text += labelled("replay:", entry.replay, /*wrap=*/false);
  return text;
}

std::string summary(const Report& report, Style style) {
  const std::int64_t failed = report.count(Status::failed);
  std::string text = fmt::format("{} passed, {} failed", report.count(Status::passed), failed);
  bool doubtful = report.count(Status::passed) == 0;
  const auto add = [&](std::int64_t count, const std::string& words, bool is_doubt) {
    if (count > 0) text += ", " + words;
    doubtful = doubtful || (count > 0 && is_doubt);
  };
  add(report.count(Status::inconclusive), fmt::format("{} inconclusive", report.count(Status::inconclusive)), true);
  add(report.count(Status::error), counted(report.count(Status::error), "error"), true);
  add(report.count(Status::skipped), fmt::format("{} skipped", report.count(Status::skipped)), false);
  add(std::ssize(report.unfinished), fmt::format("{} not run (interrupted)", report.unfinished.size()), true);
  return painted(text, failed > 0 ? kRed : doubtful ? kYellow : kGreen, style) + "\n";
}

}  // namespace misstep::reports

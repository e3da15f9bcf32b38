// The page is a shell, the report as JSON, and the scripts of reports/page/, which draw it. Each run's windows are in
// an element of their own, which the browser parses only when that run is opened.

#include <fmt/format.h>

#include <algorithm>
#include <numeric>

#include "harness/checker/property.h"
#include "harness/support/json_writer.h"
#include "harness/support/text.h"
#include "reports/cases.h"
#include "reports/coverage.h"
#include "reports/markdown.h"
#include "reports/page_assets.h"
#include "reports/report.h"
#include "reports/side_by_side.h"
#include "reports/terminal.h"
#include "trainer/storage/atomic_file.h"

namespace misstep::reports {
namespace {

// The policy forbids every request, so the page is offline whatever a report holds.
constexpr std::string_view kPageHead = R"(<!DOCTYPE html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'; script-src 'unsafe-inline'">
<title>misstep: {}</title>
<style>
{}</style>
</head>
<body>
)";

class Page {
 public:
  Page(const Report& report, const std::filesystem::path& path)
      : report_(report), order_(report.entries.size()), file_(path) {
    std::iota(order_.begin(), order_.end(), 0);
    std::ranges::stable_sort(order_, {}, [&](std::size_t index) {
      const Result& result = report.entries[index].result;
      return std::pair(urgency(result.status),
                       std::ranges::count(result.findings, Severity::warning, &Finding::severity) == 0);
    });
  }

  void write() {
    const std::string title = report_.comparisons.empty() ? std::string(trim(summary(report_, Style{})))
                                                          : std::string(verdict_title(report_));
    file_.write(fmt::format(kPageHead, title, page_style()));
    write_without_scripts(title);
    write_data("report", [&] { json_.object([&] { write_report(); }); });
    for (const std::size_t index : order_) {
      write_data(fmt::format("windows-{}", index), [&] {
        json_.list([&] { report_.entries[index].result.windows.for_each([&](const WindowRow& row) { write(row); }); });
      });
    }
    file_.write(fmt::format("<script>\n\"use strict\";\n{}</script>\n</body>\n</html>\n", page_script()));
    file_.commit();
  }

 private:
  /// Some CI servers show a page with its scripts turned off.
  void write_without_scripts(const std::string& title) {
    file_.write(fmt::format("<noscript><h1>misstep: {}</h1><p>Timelines and plots need JavaScript.</p><pre>\n", title));
    if (!report_.comparisons.empty()) file_.write(markup_text(side_by_side(report_), /*keep_newlines=*/true) + '\n');
    for (const std::size_t index : order_) {
      const Entry& entry = report_.entries[index];
      const std::string told = entry.result.status != Status::passed ? story(entry, Style{}) + '\n' : "";
      file_.write(markup_text(headline(entry, Style{}) + told, /*keep_newlines=*/true));
    }
    file_.write("</pre></noscript>\n");
  }

  template <typename Body>
  void write_data(const std::string& id, const Body& body) {
    file_.write(fmt::format(R"(<script type="application/json" id="{}">)", id));
    body();
    flush();
    file_.write("</script>\n");
  }

  /// Only a `<` could end the element, and JSON has one nowhere but in a string.
  void flush() {
    std::string safe;
    for (const char c : json_.take()) c == '<' ? safe += "\\u003c" : c == '>' ? safe += "\\u003e" : safe += c;
    file_.write(safe);
  }

  void text(std::string_view key, std::string_view value) {
    json_.field(key, printable(value, /*keep_newlines=*/true));
  }

  void write_report() {
    json_.field("misstep", report_.misstep_version);
    json_.field("torch", report_.torch_version);
    json_.field("seconds", report_.seconds);
    json_.field("unfinished", report_.unfinished);
    json_.field("faultKinds", kNames<FaultKind>);
    json_.field("batchStates", kNames<BatchState>);
    json_.key("statements").object([&] {
      for (const checker::Property& property : checker::properties()) json_.field(property.name, property.statement);
    });
    json_.key("runs").array(order_, [&](std::size_t index) { json_.object([&] { write_run(index); }); });
    json_.key("comparisons").array(report_.comparisons, [&](const compare::Comparison& comparison) {
      json_.object([&] { write(comparison); });
    });
    if (report_.comparisons.size() > 1) json_.field("grid", grid_table(report_));
    json_.key("additions").object([&] {
      for (const auto& [key, value] : report_.additions) {
        if (report_.comparisons.empty()) json_.key(key).raw(value);
      }
    });
  }

  void write_run(std::size_t index) {
    const Entry& entry = report_.entries[index];
    const Result& result = entry.result;
    json_.field("id", index);
    json_.field("name", printable(result.name));
    text("about", entry.scenario.about);
    json_.field("tags", entry.scenario.tags);
    json_.field("status", result.status);
    json_.field("outcome", result.outcome);
    text("reason", result.reason);
    json_.field("problems", result.problems);
    json_.field("expected", entry.scenario.expect.violated);
    json_.key("verdicts").object([&] {
      for (const PropertyResult& property : result.properties) json_.field(property.name, property.verdict);
    });
    json_.key("evidence").object([&] {
      for (const PropertyResult& property : result.properties) json_.field(property.name, evidence_text(property));
    });
    json_.field("notTested", result.not_tested);
    json_.key("findings").array(result.findings, [&](const Finding& found) { json_.object([&] { write(found); }); });
    json_.key("faults").array(result.faults, [&](const FaultResult& fault) {
      json_.object([&] {
        json_.field("kind", fault.kind);
        json_.field("fired", fault.fired);
      });
    });
    json_.key("restarts").array(result.restarts, [&](const auto& restart) {
      json_.object([&] {
        json_.field("batch", restart.batch);
        json_.field("resumedAt", restart.resumed_at);
      });
    });
    if (result.first_nonfinite)
      json_.key("origin").object([&] { write_first_nonfinite(json_, *result.first_nonfinite); });
    json_.field("cut", result.cut);
    json_.field("redirected", result.redirected);
    json_.field("notes", result.notes);
    text("reaction", result.reaction);
    text("output", result.output);
    json_.field("batches", result.batches_run);
    json_.field("peak", result.peak_bytes);
    json_.field("finalScale", result.final_scale);
    json_.field("precision", result.precision);
    json_.field("device", result.device);
    json_.field("accuracy", result.evaluation ? std::optional(result.evaluation->accuracy) : std::nullopt);
    json_.field("replay", entry.replay);
    json_.key("seconds").rounded(entry.seconds, 4);
    flush();
  }

  void write(const Finding& finding) {
    json_.field("property", finding.property);
    json_.field("severity", finding.severity);
    text("message", finding.message);
    json_.field("rank", finding.where.rank);
    json_.field("window", finding.where.window);
    json_.field("batch", finding.where.batch);
    json_.field("occurrences", finding.occurrences);
    json_.field("known", finding.known);
    text("source", finding.source);
    text("library", finding.library);
    text("fix", fix_for(finding));
    if (!finding.fix_code.empty()) text("fix_code", finding.fix_code);
    if (finding.protect) json_.field("protect", finding.protect);
    if (!finding.hidden_by.empty()) text("hidden_by", finding.hidden_by);
  }

  void write(const compare::Comparison& comparison) {
    text("name", comparison.name);
    json_.key("runs").array(comparison.runs, [&](const compare::Totals& run) { json_.value(run.entry); });
    json_.field("results", results_table(report_, comparison));
    json_.field("settings", settings_table(comparison));
    json_.key("pairs").list([&] {
      for (std::size_t i = 0; i < comparison.pairs.size(); ++i) {
        const compare::Pair& pair = comparison.pairs[i];
        json_.object([&] {
          json_.field("verdict", pair.verdict);
          json_.field("window", pair.window);
          text("sentence", describe_pair(comparison, i));
          if (pair.trace) text("trace", describe_trace(pair));
          json_.key("gaps").array(pair.gaps, [&](const compare::Gap& gap) { write(gap); });
        });
      }
    });
  }

  void write(const compare::Gap& gap) {
    json_.list([&] {
      json_.value(gap.window);
      json_.rounded(gap.distance, 3);
      number(gap.tolerance, 3);
    });
  }

  /// Lists and not objects, which would treble the size. page/run_data.js names the places.
  void write(const WindowRow& window) {
    json_.list([&] {
      json_.value(window.index);
      json_.value(window.applied ? 1 : 0);
      number(window.scale, 10);
      number(window.lr, 6);
      number(window.gradient_norm, 6);
      json_.value(window.peak_bytes);
      json_.array(window.batches, [&](const BatchResult& batch) {
        json_.list([&] {
          json_.value(batch.rank);
          json_.value(batch.batch);
          json_.value(static_cast<int>(batch.state));
          json_.value(batch.units);
          number(batch.weight, 6);
          number(batch.loss, 6);
          json_.value(batch.fault_bits);
        });
      });
    });
    flush();
  }

  void number(std::optional<double> value, int digits) {
    value ? json_.rounded(*value, digits) : json_.value(std::nullopt);
  }

  const Report& report_;
  std::vector<std::size_t> order_;
  AtomicFile file_;
  JsonWriter json_;
};

}  // namespace

void write_html(const Report& report, const std::filesystem::path& path) { Page(report, path).write(); }

}  // namespace misstep::reports

#include "reports/side_by_side.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <functional>

#include "harness/support/json_writer.h"
#include "harness/support/text.h"
#include "reports/markdown.h"

namespace misstep::reports {
namespace {

using compare::Comparison;
using compare::Likeness;
using compare::Totals;

std::vector<std::string> headings(std::string corner, const Comparison& comparison) {
  std::vector<std::string> row{std::move(corner)};
  for (const Totals& run : comparison.runs) row.push_back(run.label);
  return row;
}

std::vector<std::string> violated_in(const Result& result) {
  std::vector<std::string> names;
  for (const PropertyResult& property : result.properties) {
    if (property.verdict == Verdict::violated) names.push_back(property.name);
  }
  return names;
}

std::string ending_of(const Result& result) {
  if (!result.outcome) return fmt::format("not run ({})", name_of(result.status));
  if (result.cut) return "ended by misstep";
  const bool short_reason = result.outcome == Outcome::stopped && !result.reason.empty() && result.reason.size() <= 24;
  return fmt::format("{}{}", name_of(*result.outcome), short_reason ? " (" + result.reason + ")" : "");
}

/// The worst that can be said of a run.
std::string gist_of(const Result& result, const Totals& totals) {
  if (!result.outcome) return "not run";
  std::vector<std::string> parts = violated_in(result);
  if (result.outcome != Outcome::completed && result.outcome != Outcome::deadlock)
    parts.emplace_back(name_of(*result.outcome));
  if (!parts.empty()) return fmt::to_string(fmt::join(parts, ", "));
  return totals.samples_lost > 0 ? fmt::format("loses {}", totals.samples_lost) : "ok";
}

/// The tables share their columns.
std::string aligned(const std::vector<Table>& tables) {
  // A longer cell pushes the rest of its row aside, and not every row.
  constexpr std::size_t kWidestColumn = 44;
  std::vector<std::size_t> widths(tables.front().front().size());
  for (const Table& table : tables) {
    for (const auto& row : table) {
      for (std::size_t i = 0; i < row.size(); ++i)
        widths[i] = std::max(widths[i], std::min(columns_of(printable(row[i])), kWidestColumn));
    }
  }
  std::string text;
  for (const Table& table : tables) {
    for (const auto& row : table) {
      std::string line;
      for (std::size_t i = 0; i < row.size(); ++i) line += padded(printable(row[i]), widths[i]) + "   ";
      text += line.substr(0, line.find_last_not_of(' ') + 1) + '\n';
    }
    text += '\n';
  }
  return text;
}

void write_place(JsonWriter& json, const compare::Trace::Place& place) {
  json.field("run", place.run);
  json.field("phase", place.phase);
  json.field("op", place.op);
  json.field("module", place.module);
  json.field("source", place.source);
}

void write_trace(JsonWriter& json, const compare::Trace& trace) {
  json.field("found", trace.place.has_value());
  if (trace.place) write_place(json, *trace.place);
  if (trace.other) json.key("other").object([&] { write_place(json, *trace.other); });
  json.field("distance", trace.distance);
  json.field("reason", trace.reason);
}

void write_pair(JsonWriter& json, const Comparison& comparison, std::size_t index) {
  const compare::Pair& pair = comparison.pairs[index];
  json.field("runs", std::vector{comparison.runs[0].label, comparison.runs[index + 1].label});
  json.field("verdict", pair.verdict);
  json.field("updates_agreed", pair.updates_agreed);
  json.field("window", pair.window);
  json.field("cause", pair.cause.empty() ? std::nullopt : std::optional(pair.cause));
  json.field("reason", pair.reason);
  if (pair.trace) json.key("trace").object([&] { write_trace(json, *pair.trace); });
}

void write_totals(JsonWriter& json, const Report& report, const Totals& run) {
  json.field("label", run.label);
  json.field("scenario", report.entries[run.entry].result.name);
  json.field("updates_applied", run.updates_applied);
  json.field("updates_skipped", run.updates_skipped);
  json.field("samples_used", run.samples_used);
  json.field("samples_lost", run.samples_lost);
  json.field("final_loss", run.final_loss);
}

}  // namespace

Table results_table(const Report& report, const Comparison& comparison) {
  Table table{headings("result", comparison)};
  const auto add = [&](const char* what, const std::function<std::string(const Entry&, const Totals&)>& cell) {
    auto& row = table.emplace_back(1, what);
    for (const Totals& run : comparison.runs) {
      const Entry& entry = report.entries[run.entry];
      row.push_back(entry.result.outcome || table.size() == 2 ? cell(entry, run) : "-");
    }
  };
  const auto count = [](std::int64_t Totals::* member) {
    return [member](const Entry& /*entry*/, const Totals& run) { return std::to_string(run.*member); };
  };
  const auto number = [](std::optional<double> value) { return value ? fmt::format("{:.6g}", *value) : "-"; };
  add("outcome", [](const Entry& entry, const Totals& /*run*/) { return ending_of(entry.result); });
  add("violated", [](const Entry& entry, const Totals& /*run*/) {
    const std::vector<std::string> names = violated_in(entry.result);
    return names.empty() ? "none" : fmt::to_string(fmt::join(names, ", "));
  });
  add("updates applied", count(&Totals::updates_applied));
  add("updates skipped", count(&Totals::updates_skipped));
  add("samples used", count(&Totals::samples_used));
  add("samples lost", count(&Totals::samples_lost));
  add("final loss scale", [&](const Entry& entry, const Totals& /*run*/) { return number(entry.result.final_scale); });
  add("final loss", [&](const Entry& /*entry*/, const Totals& run) { return number(run.final_loss); });
  add("peak memory", [](const Entry& entry, const Totals& /*run*/) { return byte_size(entry.result.peak_bytes); });
  add("time", [](const Entry& entry, const Totals& /*run*/) { return fmt::format("{:.2f} s", entry.seconds); });
  return table;
}

Table settings_table(const Comparison& comparison) {
  Table table{headings("setting", comparison)};
  for (const compare::Setting& setting : comparison.settings) {
    auto& row = table.emplace_back(1, setting.key);
    row.insert(row.end(), setting.values.begin(), setting.values.end());
  }
  return table;
}

Table grid_table(const Report& report) {
  Table table{headings("scenario", report.comparisons.front())};
  for (const Comparison& comparison : report.comparisons) {
    auto& row = table.emplace_back(1, comparison.name);
    for (const Totals& run : comparison.runs) row.push_back(gist_of(report.entries[run.entry].result, run));
  }
  return table;
}

std::string describe_pair(const Comparison& comparison, std::size_t index) {
  const compare::Pair& pair = comparison.pairs[index];
  const std::string& first = comparison.runs[0].label;
  const std::string& other = comparison.runs[index + 1].label;
  if (pair.verdict == Likeness::equivalent) return fmt::format("{} is equivalent to {}: {}", other, first, pair.reason);
  if (pair.verdict == Likeness::different)
    return fmt::format("{} parts from {} in window {}: {}", other, first, *pair.window, pair.reason);
  return fmt::format("{} cannot be compared with {}{}: {}", other, first,
                     pair.window ? fmt::format(" from window {} on", *pair.window) : "", pair.reason);
}

std::string describe_trace(const compare::Pair& pair) { return pair.trace ? "trace: " + pair.trace->reason : ""; }

std::string_view verdict_title(const Report& report) {
  // In the order of Likeness.
  constexpr std::array kTitles{"the runs are equivalent", "the runs differ", "the comparison is inconclusive"};
  return kTitles[static_cast<std::size_t>(verdict_of(report.comparisons))];
}

std::string side_by_side(const Report& report) {
  const bool is_grid = report.comparisons.size() > 1;
  std::string text;
  if (is_grid) {
    text = markdown_table(grid_table(report));
  } else {
    const Comparison& only = report.comparisons.front();
    std::vector<Table> tables{results_table(report, only)};
    if (!only.settings.empty()) tables.push_back(settings_table(only));
    text = aligned(tables);
  }
  std::string sentences;
  for (const Comparison& comparison : report.comparisons) {
    for (std::size_t i = 0; i < comparison.pairs.size(); ++i) {
      const compare::Pair& pair = comparison.pairs[i];
      if (is_grid && !pair.trace && (!report.must_be_equivalent || pair.verdict == Likeness::equivalent)) continue;
      const std::string sentence = (is_grid ? comparison.name + ": " : "") + describe_pair(comparison, i);
      sentences += wrapped(printable(sentence), 2) + '\n';
      if (pair.trace) sentences += "  " + wrapped(printable(describe_trace(pair)), 4) + '\n';
    }
  }
  return text + (is_grid && !sentences.empty() ? "\n" : "") + sentences;
}

std::string comparisons_json(const Report& report) {
  JsonWriter json;
  json.array(report.comparisons, [&](const Comparison& comparison) {
    json.object([&] {
      json.field("name", comparison.name.empty() ? std::nullopt : std::optional(comparison.name));
      json.field("verdict", comparison.verdict());
      json.key("runs").array(comparison.runs,
                             [&](const Totals& run) { json.object([&] { write_totals(json, report, run); }); });
      json.key("settings").object([&] {
        for (const compare::Setting& setting : comparison.settings) json.field(setting.key, setting.values);
      });
      json.key("pairs").list([&] {
        for (std::size_t i = 0; i < comparison.pairs.size(); ++i) json.object([&] { write_pair(json, comparison, i); });
      });
    });
  });
  return json.take();
}

}  // namespace misstep::reports

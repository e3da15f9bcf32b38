#include "harness/explore/account.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <sstream>

#include "harness/explore/keys.h"
#include "harness/support/json_writer.h"
#include "harness/support/text.h"

namespace misstep::explore {
namespace {

using Counts = std::vector<std::pair<std::string, std::int64_t>>;

template <NamedEnum Enum>
Counts named_counts(const auto& counts) {
  Counts named;
  for (std::size_t i = 0; i < counts.size(); ++i) named.emplace_back(kNames<Enum>[i], counts[i]);
  return named;
}

std::vector<std::string> kept_keys(const Space& space) {
  std::vector<std::string> keys = variable_keys();
  std::erase_if(keys,
                [&](const std::string& key) { return !space.writes(key) || space.is_open(key, Reach::other_runs); });
  return space.scenario().program ? std::vector<std::string>{} : keys;
}

std::string listed(std::string_view label, const std::vector<std::string>& items) {
  if (items.empty()) return "";
  constexpr std::string_view kIndent = "  ";
  constexpr std::size_t kLabelWidth = 9;  // The longest label and a gap.
  return fmt::format("{}{:<{}}{}\n", kIndent, label, kLabelWidth,
                     wrapped(fmt::format("{}", fmt::join(items, ", ")), kIndent.size() + kLabelWidth));
}

/// Lists what has a count, and adds the rest to `missed`.
std::string listed(std::string_view label, const Counts& counts, std::vector<std::string>& missed) {
  std::vector<std::string> items;
  for (const auto& [name, count] : counts) {
    count > 0 ? items.push_back(fmt::format("{} {}", name, count)) : missed.push_back(name);
  }
  return listed(label, items);
}

void write_counts(JsonWriter& json, std::string_view key, const auto& counts) {
  json.key(key).object([&] {
    for (const auto& [name, count] : counts) json.field(name, count);
  });
}

/// A scenario file as one JSON value on one line. A line break inside a string is escaped, so none is lost.
std::string on_one_line(std::string text) {
  std::erase(text, '\n');
  return text;
}

void write_failure(JsonWriter& json, const Failure& failure, const std::optional<std::string>& out) {
  json.field("case", failure.number);
  json.field("failed", failure.shrunk.failures);
  json.field("out", out);
  json.field("shrink_runs", failure.shrunk.runs);
  json.field("shrink_finished", failure.shrunk.finished);
  json.field("repeats", failure.repeats);
  json.key("found").raw(on_one_line(failure.found));
  json.key("shrunk").raw(on_one_line(failure.text));
}

}  // namespace

std::string describe_coverage(const Space& space, const Exploration& exploration) {
  const Coverage& coverage = exploration.coverage;
  std::string text = fmt::format("explored {}: {}, seed {}{}\n", printable(space.scenario().name),
                                 counted(std::ssize(exploration.trials), "case"), space.scenario().seed,
                                 exploration.deterministic == false ? "; the subject is not deterministic" : "");
  if (exploration.trials.size() < 2) return text;
  std::vector<std::string> missed;
  text += listed("faults:", named_counts<FaultKind>(coverage.faults), missed);
  text += listed("places:", named_counts<Edge>(coverage.edges), missed);
  for (const auto& [property, cases] : coverage.properties) {
    if (cases == 0) missed.push_back(property);
  }
  std::vector<std::string> varied;
  varied.reserve(coverage.settings.size());
  for (const auto& setting : coverage.settings) varied.push_back(setting.first);
  return text + listed("not met:", missed) + listed("varied:", varied) + listed("kept:", kept_keys(space));
}

std::string describe_failure(const Space& space, const Failure& failure) {
  const Shrunk& shrunk = failure.shrunk;
  std::string text = fmt::format("case {} failed with {}, and was shrunk to {} in {}{}:\n", failure.number,
                                 counted(static_cast<std::int64_t>(failure.faults_found), "fault"),
                                 counted(std::ssize(shrunk.point.faults), "fault"), counted(shrunk.runs, "run"),
                                 shrunk.finished ? "" : ", before all smaller cases were tried");
  std::istringstream lines(failure.text);
  for (std::string line; std::getline(lines, line);) text += "  " + printable(line) + "\n";
  for (const Setting& setting : shrunk.point.settings) {
    if (space.writes(setting.path))
      text += fmt::format("{0} differs from the scenario's: --keep {0} would hold it\n", setting.path);
  }
  if (failure.repeats == false) text += "it passed when it was run once more: the failure comes only sometimes\n";
  return text;
}

std::string account_as_json(const Space& space, const Exploration& exploration, const std::optional<std::string>& out) {
  const Coverage& coverage = exploration.coverage;
  JsonWriter json(/*indented_depth=*/1);
  json.object([&] {
    json.field("scenario", space.scenario().name);
    json.field("seed", space.scenario().seed);
    json.field("cases", exploration.trials.size());
    json.field("deterministic", exploration.deterministic);
    write_counts(json, "faults", named_counts<FaultKind>(coverage.faults));
    write_counts(json, "places", named_counts<Edge>(coverage.edges));
    write_counts(json, "properties", coverage.properties);
    json.key("varied").object([&] {
      for (const auto& [key, values] : coverage.settings)
        json.key(key).array(values, [&](const auto& value) { json.raw(value.first); });
    });
    json.field("kept", kept_keys(space));
    const auto& failure = exploration.failure;
    failure ? json.key("failure").object([&] { write_failure(json, *failure, out); })
            : json.field("failure", std::nullopt);
  });
  return json.take();
}

}  // namespace misstep::explore

#pragma once

#include <algorithm>
#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "harness/checker/result.h"
#include "harness/compare/comparison.h"
#include "harness/support/json_writer.h"

namespace misstep::reports {

inline constexpr int kFormat = 1;

struct Entry {
  Scenario scenario;
  Result result;
  double seconds = 0;
  std::string replay;  ///< A shell command.
  std::optional<std::string> history;
  std::string file;                          ///< The scenario's, for a link to it. Empty if there is none.
  std::optional<std::string> stored_policy;  ///< As JSON, where the entry was read from a report.
};

struct Report {
  std::string misstep_version;
  std::string torch_version;
  std::vector<Entry> entries;
  /// The names of the scenarios that an interrupt left without a result.
  std::vector<std::string> unfinished;
  double seconds = 0;
  /// A command's own keys in the JSON report. Each value is JSON.
  std::vector<std::pair<std::string, std::string>> additions;
  /// From `compare`, which describes its runs: one that failed its own expectations does not fail the command.
  std::vector<compare::Comparison> comparisons;
  bool must_be_equivalent = false;

  [[nodiscard]] std::int64_t count(Status status) const {
    return std::ranges::count(entries, status, [](const Entry& entry) { return entry.result.status; });
  }
};

/// Each writes its file whole or not at all, and throws std::system_error.
void write_json(const Report& report, const std::filesystem::path& path);
void write_junit(const Report& report, const std::filesystem::path& path);
void write_html(const Report& report, const std::filesystem::path& path);

/// Each writes its keys into an open object.
void write_finding(JsonWriter& json, const Finding& finding);
void write_first_nonfinite(JsonWriter& json, const FirstNonFinite& first);

}  // namespace misstep::reports

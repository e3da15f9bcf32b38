#pragma once

// The one result model. Every report is a view of it.

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "harness/checker/window_log.h"
#include "harness/history/events.h"
#include "harness/scenario/scenario.h"

namespace misstep {

/// Counts the releases that added causes. A baseline does not fail on one that it predates.
inline constexpr int kCatalogue = 3;

enum class Verdict { held, violated, inconclusive, not_exercised };
template <>
inline constexpr auto kNames<Verdict> = name_list("held", "violated", "inconclusive", "not_exercised");

enum class Status { passed, failed, inconclusive, skipped, error };
template <>
inline constexpr auto kNames<Status> = name_list("passed", "failed", "inconclusive", "skipped", "error");

enum class Severity { error, warning };
template <>
inline constexpr auto kNames<Severity> = name_list("error", "warning");

/// What `misstep protect` does to a finding. An error that it `softens` stays as a warning.
enum class Protection { cures, softens, leaves };
template <>
inline constexpr auto kNames<Protection> = name_list("cures", "softens", "leaves");

struct Location {
  std::optional<int> rank;
  std::optional<std::int64_t> window;
  std::optional<std::int64_t> batch;
};

/// One cause, at the first place where it showed.
struct Finding {
  std::string property;
  Severity severity = Severity::error;
  std::string message;
  Location where;
  std::int64_t occurrences = 1;
  std::string cause;  ///< A short name that stays the same from run to run. With the property, it identifies a finding.
  std::string source;                 ///< The user's file and line, if the subject is a program of theirs.
  std::string fix;                    ///< Set if the property's own advice is not the one for this cause.
  bool known = false;                 ///< The baseline has it.
  int since = 1;                      ///< The first `kCatalogue` that could find it.
  std::string library;                ///< The library's file and line, if the user's line only calls it.
  std::string fix_code;               ///< Lines of Python that `fix` speaks of.
  std::optional<Protection> protect;  ///< Unset if that was not tried.
  std::string hidden_by;              ///< The property whose error in the baseline kept this from showing.
};

/// The user's file and line, and the library's, of a `history::Source`.
inline std::pair<std::string, std::string> split_source(const std::string& source) {
  const std::size_t bracket = source.rfind(" (");
  if (bracket == std::string::npos || !source.ends_with(')')) return {source, ""};
  return {source.substr(0, bracket), source.substr(bracket + 2, source.size() - bracket - 3)};
}

struct PropertyResult {
  std::string name;
  Verdict verdict = Verdict::not_exercised;
  std::string doubt;          ///< Why it is inconclusive.
  std::int64_t evidence = 0;  ///< How many windows, or what else the property counts, it was checked on.
};

struct FaultResult {
  FaultKind kind = FaultKind::nan_loss;
  std::int64_t fired = 0;
  std::optional<Location> missed;  ///< The first place where it should have fired and did not.
};

struct FirstNonFinite {
  int rank = 0;
  std::int64_t batch = 0;
  Phase phase = Phase::forward;
  std::optional<std::string> module;
  bool injected = false;
  std::optional<std::string> op;
  std::optional<std::string> source;
};

/// A `restart` or a `preempt` that fired.
struct Restart {
  std::int64_t batch = 0;
  During during = During::batch;
  std::optional<std::int64_t> resumed_at;  ///< The first window after it. Unset if the run could not resume.
  std::int64_t batches_lost = 0;           ///< Begun on rank 0, and rolled back.
  FaultKind kind = FaultKind::restart;
};

struct Result {
  std::string name;
  Status status = Status::error;
  /// Why the status is not `passed`.
  std::vector<std::string> problems;
  std::optional<Outcome> outcome;  ///< Unset if nothing ran.
  std::string reason;              ///< The loop's own word for its stop, or what ended it.
  std::vector<PropertyResult> properties;
  std::vector<Finding> findings;
  std::vector<FaultResult> faults;
  std::int64_t batches_run = 0;
  WindowLog windows;
  std::optional<FirstNonFinite> first_nonfinite;
  std::int64_t peak_bytes = 0;
  std::int64_t host_syncs = 0;
  std::int64_t checkpoints_saved = 0;
  std::int64_t checkpoints_refused = 0;
  std::optional<history::Evaluation> evaluation;
  std::optional<double> final_scale;
  std::optional<std::string> fingerprint;
  // As measured.
  std::optional<Precision> precision;
  std::optional<std::string> device;
  std::vector<Restart> restarts;
  /// Those of the problems that make it inconclusive, and do not fail it.
  std::vector<std::string> doubts;
  // Of a user's program.
  std::vector<std::string> notes;
  std::string reaction;  ///< What it did about its faults, in a few words.
  std::string output;    ///< The end of what it wrote, if it failed.
  bool cut = false;      ///< It was ended early, with its evidence.
  bool redirected = false;
  bool ranks_out_of_step = false;  ///< It was cut while one rank was batches ahead of another.
  /// By dotted path under `trainer`: the values, as JSON, that would explain the run. The likeliest is first.
  std::map<std::string, std::vector<std::string>> inferred;
  std::vector<std::string> unchecked_keys;  ///< Declared, and nothing in the run bore on them.
  std::vector<std::string> not_tested;      ///< Beside those, and the properties that were not exercised.
};

}  // namespace misstep

#pragma once

// What `misstep compare` finds out, as plain data for the reports.

#include <cstdint>
#include <filesystem>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "harness/checker/result.h"

namespace misstep::compare {

/// A finished run.
struct Subject {
  std::string label;
  std::size_t entry = 0;  ///< Its place among the report's scenarios.
  const Scenario& scenario;
  const Result& result;
  std::filesystem::path history;
};

struct Totals {
  std::string label;
  std::size_t entry = 0;
  std::int64_t updates_applied = 0;
  std::int64_t updates_skipped = 0;
  std::int64_t samples_used = 0;
  std::int64_t samples_lost = 0;     ///< Begun, and in no update.
  std::optional<double> final_loss;  ///< The mean over the last window's units.
};

/// A key whose value is not the same in all runs.
struct Setting {
  std::string key;
  std::vector<std::string> values;  ///< One for each run.
};

enum class Likeness { equivalent, different, inconclusive };

/// How far apart one update's two gradients are, and may be, as shares of their length.
struct Gap {
  std::int64_t window = 0;
  double distance = 0;
  std::optional<double> tolerance;  ///< Unset once the runs have parted.
};

/// The first operation at which two runs part.
struct Trace {
  struct Place {
    std::string run;
    Phase phase = Phase::forward;
    std::string op;
    std::optional<std::string> module;
    std::optional<std::string> source;
  };

  std::optional<Place> place;  ///< Unset if none was found.
  std::optional<Place> other;  ///< What the other run has there, if anything.
  std::optional<double> distance;
  std::string reason;
};

/// One run's updates against the first run's.
struct Pair {
  Likeness verdict = Likeness::inconclusive;
  std::int64_t updates_agreed = 0;
  std::optional<std::int64_t> window;  ///< Where they part, or where the evidence ends.
  std::string cause;                   ///< A short name for the reason. Empty if they are equivalent.
  std::string reason;
  std::vector<Gap> gaps;
  std::optional<Trace> trace;
};

struct Comparison {
  std::string name;  ///< What the runs have in common, if they come from one scenario.
  std::vector<Totals> runs;
  std::vector<Setting> settings;
  std::vector<Pair> pairs;  ///< For each run after the first.

  /// `different` if any pair is, and otherwise `inconclusive` if any is.
  [[nodiscard]] Likeness verdict() const;
};

Likeness verdict_of(std::span<const Comparison> comparisons);

/// Needs two subjects or more.
Comparison compare(std::string name, std::span<const Subject> subjects);

}  // namespace misstep::compare

template <>
inline constexpr auto misstep::kNames<misstep::compare::Likeness> =
    misstep::name_list("equivalent", "different", "inconclusive");

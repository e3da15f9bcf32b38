#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "harness/checker/policy/clean_run.h"
#include "harness/checker/result.h"
#include "harness/explore/case.h"

namespace misstep::explore {

struct Span {
  std::int64_t first = 0;
  std::int64_t last = 0;
  bool tail = false;
  bool later_epoch = false;
  bool grows = false;  ///< In a clean run, the scale grows at its end.
  bool saves = false;  ///< A checkpoint follows it, in a run with a restart.
};

/// Where faults can go: the windows and ranks of a clean run.
struct RunLayout {
  std::vector<Span> windows;
  int ranks = 1;
  std::optional<double> scale;  ///< At the start. Unset without a scaler.
  std::optional<int> patience;  ///< Unset if there is none, or none is known.
  bool patience_counts_losses = false;
  std::vector<std::string> modules;  ///< Empty if their names are not known.
  bool program = false;
  bool evaluates = true;  ///< The built-in loop does once a fault strikes its metric.
  /// The first batch at which a restart has something to resume from. The built-in loop needs nothing.
  std::optional<std::int64_t> resumes_from = 0;

  /// False for a plan that no stock loop could answer, or that may leave a program without a checkpoint to resume from.
  [[nodiscard]] bool admits(std::span<const Fault> faults) const;

  /// The last window for a batch past the end.
  [[nodiscard]] std::size_t window_of(std::int64_t batch) const;
  /// The selected batches that the run has, in order.
  [[nodiscard]] std::vector<std::int64_t> batches_in(const Selection& selection) const;
};

/// Of the built-in loop, from its keys.
RunLayout planned_layout(const Scenario& scenario);

/// Of a program, from what its clean run did.
RunLayout measured_layout(const Scenario& scenario, const Result& clean, const checker::CleanRun& loop);

/// `fault` at the same places of the same windows, in a run of another shape.
Fault moved(Fault fault, const RunLayout& from, const RunLayout& to);

/// The shortest way to write `batches`, which must be sorted, distinct and not empty.
Selection selection_of(std::vector<std::int64_t> batches);

}  // namespace misstep::explore

#pragma once

// A run's windows, as they follow from its updates and from what the ledger found in them.

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "harness/checker/result.h"
#include "harness/checker/script/flow.h"

namespace misstep::checker::script {

/// One window of one optimizer on one rank.
struct Span {
  std::int64_t index = 0;
  std::int64_t first = 0;
  std::int64_t last = 0;
  const Update* update = nullptr;  ///< Null if the loop moved on without one.
  Content content;
  /// By rank and batch: the factor on that batch's mean loss, before clipping. Empty unless it was measured.
  std::map<std::pair<int, std::int64_t>, double> weights;
  bool one_term = true;  ///< Only then does the weights' total mean anything.
  bool quiet = false;    ///< No fault or bad value was in it, or shortly before it.

  [[nodiscard]] std::int64_t size() const { return last - first + 1; }
  [[nodiscard]] bool applied() const { return update != nullptr && update->applied; }
  [[nodiscard]] bool weighed() const { return quiet && applied() && !weights.empty(); }
  [[nodiscard]] double total() const;
  /// The norm or value that its unscaled gradient was clipped to.
  [[nodiscard]] std::optional<double> clip_limit() const;
  /// Where the optimizer was called.
  [[nodiscard]] std::string source() const { return update != nullptr ? update->gradient.source.value_or("") : ""; }
};

/// One optimizer on one rank.
struct Course {
  int rank = 0;
  std::int64_t lane_number = 0;
  const RankTrace* trace = nullptr;
  const LaneTrace* lane = nullptr;
  std::vector<Clearing> clearings;
  std::int64_t usual_size = 1;
  std::vector<Span> spans;

  [[nodiscard]] const Span* span_of(std::int64_t batch) const;
  [[nodiscard]] const history::Backward& pass(std::size_t step) const;
  [[nodiscard]] bool knows_epochs() const;
  /// Whether a new epoch begins after `first`, and by `last`.
  [[nodiscard]] bool crosses_epochs(std::int64_t first, std::int64_t last) const;
  [[nodiscard]] double scale_of(const Span& span) const { return trace->batches[span.last].batch.scale; }
  [[nodiscard]] std::string loss_source(std::int64_t batch) const;
};

/// A history with all that has been worked out about it.
struct Study {
  /// `clean` tells the windows' usual size, which a run full of faults does not show. Throws InputError.
  Study(const history::History& history, int ranks, const Study* clean = nullptr);
  Study(const Study&) = delete;
  Study& operator=(const Study&) = delete;
  ~Study() = default;

  Trace trace;
  std::vector<Course> courses;  ///< By lane, and within it by rank. A lane that never stepped is left out, if any did.

  /// The first optimizer's on rank 0, which reports show. Null if there is none.
  [[nodiscard]] const Course* main() const { return courses.empty() ? nullptr : &courses.front(); }
  [[nodiscard]] const Course* find(std::int64_t lane, int rank) const;
  /// In the numbering of the main course.
  [[nodiscard]] Location at(int rank, std::int64_t batch) const;
  /// The first batch among these that was disturbed or bad, on any rank; without one, the last on `rank`.
  [[nodiscard]] Location at_culprit(int rank, std::int64_t first, std::int64_t last) const;
};

}  // namespace misstep::checker::script

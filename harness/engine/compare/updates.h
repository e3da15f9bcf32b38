#pragma once

// A run as the series of updates that it applied, which is all that two differently batched runs have in common.

#include <cstdint>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "harness/checker/window_reader.h"
#include "harness/engine/compare/comparison.h"

namespace misstep::compare {

/// As rank 0 applied it.
struct Update {
  WindowRow row;
  std::optional<WindowRow> skipped;  ///< The first window since the last update that was not applied.
  std::set<FaultKind> faults;        ///< Those that struck since the last update, and change a value.
  std::vector<std::string> data;     ///< The batches' digests, by rank.
  history::Summary gradient;         ///< Unscaled, weighted and clipped: what the optimizer was given.
  double clip = 1;
  double lr = 0;
  history::State before;  ///< As the last update left it, so that a change between two updates counts too.
  history::State after;

  [[nodiscard]] bool finite() const;
};

class UpdateReader {
 public:
  /// Throws InputError if the history is damaged. The subject must outlive the reader.
  explicit UpdateReader(const Subject& subject);

  std::optional<Update> next();
  /// Once `next` has given nothing: the first of the windows after the last update.
  [[nodiscard]] const std::optional<WindowRow>& left_over() const { return left_over_; }
  /// Known once `next` has been called.
  [[nodiscard]] std::int64_t parameters() const;

 private:
  history::History history_;
  checker::WindowReader windows_;
  std::vector<WindowRow> rows_;
  std::optional<history::State> state_;
  std::optional<WindowRow> left_over_;
};

/// The Euclidean distance between what two sketches stand for. The estimate is good to about an eighth.
double distance(const history::Sketch& a, const history::Sketch& b);
history::Summary times(history::Summary summary, double factor);
/// `after` less `before`. Its norm is the sketch's.
history::Summary change(const history::Summary& before, const history::Summary& after);

}  // namespace misstep::compare

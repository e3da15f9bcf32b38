#pragma once

// A run as the series of updates that it applied, which is all that two differently batched runs have in common.

#include <cstdint>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "harness/compare/comparison.h"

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

/// The updates of one optimizer, in order.
class UpdateReader {
 public:
  virtual ~UpdateReader() = default;

  std::optional<Update> next();
  /// Once `next` has given nothing: the first of the windows after the last update.
  [[nodiscard]] const std::optional<WindowRow>& left_over() const { return left_over_; }
  /// Known once `next` has been called.
  [[nodiscard]] std::int64_t parameters() const { return start_ ? start_->parameters : 0; }

 protected:
  /// What a window shows, whichever kind of history it comes from.
  struct Seen {
    std::int64_t index = 0;
    std::vector<FaultKind> faults;
    std::vector<std::string> data;
    history::Summary held;
    std::optional<history::WindowEnd> end;  ///< Set if it was applied.
  };

  /// It must set `start_` by the time that it gives a window.
  virtual std::optional<Seen> next_window() = 0;

  std::optional<history::Start> start_;
  std::vector<WindowRow> rows_;  ///< Empty if the result's rows are those of another optimizer.

 private:
  std::optional<history::State> state_;
  std::optional<WindowRow> left_over_;
};

/// The result's windows. A batch that several ranks work on together, as under tensor parallelism, is in them once.
std::vector<WindowRow> distinct_rows(const Subject& subject);

/// One for each optimizer. Throws InputError if the history is damaged. The subject must outlive them.
std::vector<std::unique_ptr<UpdateReader>> read_updates(const Subject& subject);

/// The Euclidean distance between what two sketches stand for. The estimate is good to about an eighth.
double distance(const history::Sketch& a, const history::Sketch& b);
history::Summary times(history::Summary summary, double factor);
/// `after` less `before`. Its norm is the sketch's.
history::Summary change(const history::Summary& before, const history::Summary& after);

}  // namespace misstep::compare

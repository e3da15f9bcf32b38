#pragma once

// The learning rates of a clean run. No scheduler is asked, so a schedule by hand counts too.

#include <cstdint>
#include <optional>
#include <vector>

#include "harness/checker/windows/window.h"

namespace misstep::checker {

/// Whether the rate changes between the batches of a window, between windows, or more rarely.
enum class Pace { batch, update, slower };

class RateCurve {
 public:
  struct Point {
    std::int64_t batch = 0;  ///< The window's last.
    double rate = 0;
    bool applied = false;
    std::optional<std::int64_t> epoch;
  };

  void add(const Window& window);

  [[nodiscard]] Pace pace() const;
  /// One for each of the first few thousand calls of the optimizer.
  [[nodiscard]] const std::vector<Point>& points() const { return points_; }
  /// The first at or after this batch.
  [[nodiscard]] std::vector<Point>::const_iterator at(std::int64_t batch) const;
  /// The rates, one for each step of the schedule.
  [[nodiscard]] std::vector<double> steps() const;
  [[nodiscard]] bool moves() const;
  [[nodiscard]] bool moves_only_between_epochs() const { return moves() && changes_within_epochs_ == 0; }
  /// How many of its steps come before its highest rate.
  [[nodiscard]] std::int64_t rise() const;
  /// The first step at which a fall bends smoothly into a rise, as a cosine does past its end. A cycle that is meant
  /// turns at a corner, or jumps.
  [[nodiscard]] std::optional<std::size_t> smooth_turn() const;
  /// Whether the rates have that schedule's shape, over any number of steps. Of a run that was `cut`, its beginning.
  [[nodiscard]] bool has_shape(SchedulePolicy::Name name, bool cut) const;

 private:
  std::vector<Point> points_;
  std::optional<double> rate_at_last_batch_;
  bool last_was_quiet_update_ = false;
  std::int64_t windows_with_changes_ = 0;
  std::int64_t changes_within_epochs_ = 0;
};

/// The rate that a schedule gives at `step` of `steps`.
double scheduled_rate(const Policy& policy, double step, double steps);

}  // namespace misstep::checker

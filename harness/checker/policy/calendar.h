#pragma once

#include <cstdint>

#include "harness/scenario/scenario.h"

namespace misstep::checker {

/// The batches that the policy puts in one window.
struct DeclaredWindow {
  std::int64_t first = 0;
  std::int64_t last = -1;
  bool steps = false;  ///< False for a tail that is never applied.
};

/// Where the policy's updates fall. It is worked out apart from the trainer's timetable, which it is there to check.
class Calendar {
 public:
  explicit Calendar(const Scenario& scenario);

  /// The window that starts at `first`. It is empty past the run's end.
  [[nodiscard]] DeclaredWindow window_from(std::int64_t first) const;
  [[nodiscard]] std::int64_t epoch_of(std::int64_t batch) const { return batch / per_epoch_; }
  [[nodiscard]] std::int64_t last_in_epoch_of(std::int64_t batch) const {
    return (epoch_of(batch) + 1) * per_epoch_ - 1;
  }
  [[nodiscard]] std::int64_t batches() const { return batches_; }
  [[nodiscard]] std::int64_t updates() const;

 private:
  Tail tail_;
  std::int64_t accumulation_;
  std::int64_t per_epoch_;
  std::int64_t batches_;
};

}  // namespace misstep::checker

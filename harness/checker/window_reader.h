#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "harness/checker/run_end.h"
#include "harness/checker/window.h"
#include "harness/history/history.h"

namespace misstep::checker {

/// Reads one rank's events a window at a time, up to its stance.
class RankReader {
 public:
  RankReader(const history::History& history, int rank, const RunEnd& end, std::size_t faults);

  /// An empty window once there are no more. Throws InputError at an event that is out of place.
  RankWindow next();
  [[nodiscard]] bool done() const { return !upcoming_; }

  [[nodiscard]] const std::optional<history::Start>& start() const { return start_; }
  [[nodiscard]] const std::optional<history::Evaluation>& evaluation() const { return evaluation_; }

 private:
  void advance();
  void take(history::Event event, RankWindow& window);
  void require(bool holds, const char* cause) const;

  history::Stream stream_;
  int rank_;
  std::int64_t collectives_left_;
  std::size_t faults_;
  std::optional<history::Event> upcoming_;
  history::Ending ending_ = history::Ending::blocked;
  std::optional<history::Start> start_;
  std::optional<history::Evaluation> evaluation_;
  history::State state_;
  std::int64_t last_batch_ = -1;
  bool in_collective_ = false;  ///< One has been announced since the last forward pass began.
};

/// Reads the windows that count: those that a restart rolled back are passed over.
class WindowReader {
 public:
  WindowReader(const history::History& history, const Scenario& scenario, const RunEnd& end);

  std::optional<Window> next();
  /// The reference lasts until the next window is read.
  [[nodiscard]] const RankReader& first_rank() const { return ranks_.front(); }

 private:
  struct Part {
    history::History history;
    RunEnd end;
    std::int64_t rolled_back_from = INT64_MAX;
  };

  void open(std::size_t part);

  std::vector<Part> parts_;
  std::size_t part_ = 0;
  std::size_t faults_;
  std::vector<RankReader> ranks_;
  std::int64_t index_ = 0;
};

}  // namespace misstep::checker

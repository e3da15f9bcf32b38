#pragma once

#include <deque>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "harness/checker/ledger/ledger.h"
#include "harness/checker/windows/window.h"

namespace misstep::checker {

/// Which windows to read from a history, and what is known of it already.
struct Reading {
  std::int64_t optimizer = 0;
  /// A program leaves no event where it moves on without a step. Such batches are cut into windows of the size that its
  /// updates usually have. Unset for the built-in trainer, whose history marks the end of every window.
  std::optional<std::int64_t> usual_size;
  std::size_t faults = SIZE_MAX;  ///< In the scenario.
  bool left_loop = false;         ///< The program stopped by leaving its loop, and exited as if all were well.
  /// By rank and batch: first non-finite values that another run has traced to their operation.
  std::map<std::pair<int, std::int64_t>, history::NonFinite> origins;
};

/// Cuts one rank's events into windows, from the evidence of its steps and of what the ledger found in them.
class RankReader {
 public:
  RankReader(Ledger& ledger, int rank, std::string source, const Reading& reading);

  /// An empty window once there are no more. Throws InputError at an event that is out of place.
  RankWindow next();
  [[nodiscard]] bool done();

  [[nodiscard]] const std::optional<history::Start>& start() const { return start_; }
  [[nodiscard]] const std::optional<history::Evaluation>& evaluation() const { return evaluation_; }

 private:
  void take(Ledger::Entry entry);
  void take_batch(history::Batch batch);
  void take_backward(history::Backward backward, std::shared_ptr<Contribution> contribution);
  void take_fault(history::FaultFired fault);
  void finish(const history::End& end);
  void emit_updates();
  void emit_idle_before(std::int64_t first_needed);
  [[nodiscard]] std::size_t idle_size() const;
  void emit(RankWindow window, std::size_t batches);
  void weigh(RankWindow& window) const;
  BatchRecord* find_batch(std::int64_t number);
  Pass& last_pass();
  void require(bool holds, const char* cause) const;

  Ledger& ledger_;
  int rank_;
  Place place_;
  const Reading& reading_;
  std::optional<history::Start> start_;
  std::optional<history::Evaluation> evaluation_;
  history::State state_;
  double scale_before_drift_ = 1;

  // What is in no window yet.
  std::deque<BatchRecord> batches_;
  std::vector<RankWindow> updates_;  ///< All after the last of those batches.
  std::deque<history::FaultFired> faults_;
  std::deque<Save> saves_;
  bool open_ = false;  ///< Something has happened since the last update.

  std::deque<RankWindow> ready_;
  std::optional<history::Batch> newest_;  ///< The last batch to begin.
  std::int64_t windows_ = 0;
  bool in_collective_ = false;  ///< One has been announced since the last forward pass began.
  bool finished_ = false;
};

}  // namespace misstep::checker

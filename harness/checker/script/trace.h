#pragma once

// The history of a loop that declares nothing, held whole. Its windows are not known until it has been read, and its
// runs are short, because each ends once it has its evidence.

#include <cstdint>
#include <map>
#include <optional>
#include <variant>
#include <vector>

#include "harness/checker/run_end.h"
#include "harness/history/history.h"

namespace misstep::checker::script {

struct BatchTrace {
  history::Batch batch;
  history::Forward forward;
  std::optional<history::Loss> loss;
  std::optional<history::NonFinite> nonfinite;
  std::vector<FaultKind> faults;
  bool ran_backward = false;
  bool gave_gradient = false;  ///< Other than zero.
  bool bad_gradient = false;
  bool out_of_memory = false;

  [[nodiscard]] bool bad_loss() const;
  [[nodiscard]] bool bad() const { return bad_loss() || bad_gradient || nonfinite; }
  [[nodiscard]] bool has_fault(FaultKind kind) const;
  /// A fault struck it, or memory ran out. A limit that refused nothing, a pause and extreme data are no such thing.
  [[nodiscard]] bool disturbed() const;
  [[nodiscard]] std::int64_t units() const { return loss && loss->units ? *loss->units : batch.units; }
};

/// The end of a window: the optimizer was called, or the scaler refused to call it.
struct Update {
  history::Gradient gradient;
  std::optional<history::WindowEnd> end;
  history::State before;
  bool applied = false;

  [[nodiscard]] double multiplier() const { return end ? end->multiplier : 1; }
};

/// One look at a lane's gradient.
struct Step {
  std::variant<history::Backward, history::Clip, Update> what;
  std::int64_t batch = 0;
  std::size_t collectives = 0;  ///< That the rank had announced by then.
};

/// The parameters of one optimizer.
struct LaneTrace {
  history::Start start;
  std::vector<Step> steps;
  history::State last;
};

struct RankTrace {
  std::vector<BatchTrace> batches;  ///< Numbered from 0, without gaps.
  std::map<std::int64_t, LaneTrace> lanes;
  std::vector<history::FaultFired> faults;
  std::vector<std::int64_t> collectives;  ///< The batch of each.
  std::vector<std::int64_t> saves;        ///< The batch of each.
  std::string save_source;
  history::End end;

  [[nodiscard]] const BatchTrace* find(std::int64_t batch) const;
};

class Trace {
 public:
  /// Throws InputError if the history is damaged or cut off.
  Trace(const history::History& history, int rank_count);

  std::vector<RankTrace> ranks;
  RunEnd end;
  bool cut = false;                         ///< The probe ended the run, and not the program.
  std::optional<std::int64_t> first_fault;  ///< The first batch that was disturbed on any rank.
  std::optional<std::int64_t> last_fault;

  [[nodiscard]] std::int64_t batches() const { return std::ssize(ranks[0].batches); }
  /// Whether any of these batches, on any rank, was disturbed or bad.
  [[nodiscard]] bool troubled(std::int64_t first, std::int64_t last) const;
  [[nodiscard]] bool before_faults(std::int64_t batch) const { return !first_fault || batch < *first_fault; }
  [[nodiscard]] bool fired(FaultKind kind) const;

 private:
  std::vector<std::int64_t> troubled_before_;
};

}  // namespace misstep::checker::script

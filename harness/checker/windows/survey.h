#pragma once

// A first pass over a program's history, for what must be known before its windows can be cut and judged.

#include <cstdint>
#include <map>
#include <optional>
#include <set>
#include <vector>

#include "harness/checker/run_end.h"
#include "harness/checker/windows/rank_reader.h"

namespace misstep::checker {

struct Survey {
  struct Rank {
    std::int64_t batches = 0;
    std::int64_t batch_at_last_collective = 0;
    history::End end{history::Ending::blocked};
    std::vector<std::int64_t> shares_data;  ///< The ranks that may have its batches by design.
    std::string first_data;
  };

  /// By optimizer: how many batches its updates usually have. One that never stepped is left out, if any did.
  std::map<std::int64_t, std::int64_t> usual_size;
  std::vector<Rank> ranks;
  bool knows_epochs = false;
  bool stepped = false;
  // Of the batches that were disturbed, on any rank.
  std::optional<std::int64_t> first_fault;
  std::optional<std::int64_t> last_fault;
  std::optional<std::int64_t> last_trouble;  ///< Disturbed or bad.
  std::set<FaultKind> fired;
  std::optional<std::int64_t> relaunched_at;  ///< The batch of the first restart or preemption.
  std::int64_t metrics_struck = 0;            ///< On the rank with the most.
  bool endless_fault = false;                 ///< One that never ends had begun.
  /// The batch after which the state was non-finite for good.
  std::optional<std::int64_t> poisoned_after;
  bool healed = false;  ///< The state was non-finite, and then good again.
  bool sharded = false;
  /// The batch after which some ranks of a sharded run updated their shards, and others went on without.
  std::optional<std::int64_t> parted_after;
  /// `poisoned_after`, `parted_after`, or the batch after which a spike was applied as it was. All that is wrong from
  /// there on is an echo.
  std::optional<std::int64_t> harmed_after;
  /// It ended early, and as if all were well, just after trouble: it stopped by leaving its loop.
  bool left_loop = false;

  [[nodiscard]] std::int64_t batches() const { return ranks.empty() ? 0 : ranks[0].batches; }
  [[nodiscard]] bool was_preempted() const { return fired.contains(FaultKind::preempt); }
  [[nodiscard]] std::int64_t main_size() const { return usual_size.empty() ? 1 : usual_size.begin()->second; }
  [[nodiscard]] bool before_faults(std::int64_t batch) const { return !first_fault || batch < *first_fault; }
  /// Whether something was wrong within its last two windows.
  [[nodiscard]] bool ended_in_trouble(std::int64_t batches) const { return last_trouble >= batches - 2 * main_size(); }
  [[nodiscard]] bool may_share_data(int rank, int other) const;
  /// Whether it has the very batches of a lower rank, as it is meant to.
  [[nodiscard]] bool repeats_data(int rank) const;
  /// The ranks that do not: the degree of data parallelism.
  [[nodiscard]] int replicas() const;
  [[nodiscard]] Reading reading(std::int64_t optimizer) const;
};

/// `clean` tells the windows' usual size, which a run full of faults does not show. It may be null.
Survey survey_run(const history::History& history, const RunEnd& end, const std::vector<Fault>& faults,
                  const Survey* clean);

}  // namespace misstep::checker

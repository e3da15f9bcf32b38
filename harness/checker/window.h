#pragma once

// The history regrouped into windows, each with all ranks side by side.

#include <cstdint>
#include <initializer_list>
#include <optional>
#include <vector>

#include "harness/checker/result.h"
#include "harness/history/events.h"

namespace misstep::checker {

/// One attempt at a batch, or at a part of it.
struct Pass {
  history::Forward forward;
  std::optional<history::Loss> loss;
  std::optional<history::Backward> backward;
  bool out_of_memory = false;
  bool bucket_had_left = false;  ///< When memory ran out.

  [[nodiscard]] bool bad_loss() const;
  [[nodiscard]] bool ran_backward() const { return backward && backward->completed; }
};

struct BatchRecord {
  history::Batch batch;
  std::vector<Pass> passes;
  std::vector<FaultKind> faults;
  std::optional<history::NonFinite> first_nonfinite;

  [[nodiscard]] std::int64_t number() const { return batch.batch; }
  /// A forward pass got as far as its loss.
  [[nodiscard]] bool has_loss() const;
  [[nodiscard]] bool bad_loss() const;
  /// A completed backward pass gave a non-finite gradient.
  [[nodiscard]] bool bad_gradient() const;
  [[nodiscard]] bool has_fault(std::initializer_list<FaultKind> kinds) const;
  /// A fault struck it that may make its loss, or its gradient, non-finite.
  [[nodiscard]] bool bad_loss_injected() const;
  [[nodiscard]] bool bad_gradient_injected() const;
};

/// What one rank did in one window.
struct RankWindow {
  int rank = 0;
  std::vector<BatchRecord> batches;
  std::vector<history::FaultFired> faults;
  /// As the last window left it, or as a drift in this one did.
  history::State before;
  double scale_at_start = 1;
  std::optional<history::Gradient> gradient;
  bool out_of_memory_in_update = false;
  /// Unset if the rank did not get as far as the window's end.
  std::optional<history::WindowEnd> end;
  std::vector<history::Checkpoint> checkpoints;
  /// Set if the rank began nothing after this window.
  std::optional<history::Ending> ending;

  [[nodiscard]] const history::State& after() const { return end ? end->state : before; }
  [[nodiscard]] double scale() const { return before.scale; }
  [[nodiscard]] bool scale_drifted() const { return before.scale != scale_at_start; }
  /// The weights or the optimizer's state changed. This, not the loop's word, is what "applied" means.
  [[nodiscard]] bool applied() const;
  [[nodiscard]] bool stopped() const { return ending == history::Ending::stopped; }
  [[nodiscard]] bool out_of_memory() const;
};

/// Whether weights, optimizer state or scale are non-finite. What follows from that is an echo, not a new violation.
bool is_poisoned(const history::State& state);

struct Window {
  std::int64_t index = 0;
  std::vector<RankWindow> ranks;
  bool resumed = false;  ///< It is the first after a restart.

  /// Every rank closed it.
  [[nodiscard]] bool complete() const;
  [[nodiscard]] bool poisoned_before() const;
  [[nodiscard]] bool poisoned_after() const;
  [[nodiscard]] Location at(const RankWindow& rank, const BatchRecord& batch) const {
    return {rank.rank, index, batch.number()};
  }
  /// At the rank's last batch, which is where a window's decision is taken.
  [[nodiscard]] Location at(const RankWindow& rank) const;
  [[nodiscard]] Location at_start(const RankWindow& rank) const {
    return rank.batches.empty() ? at(rank) : at(rank, rank.batches.front());
  }
  /// At the first batch that had a non-finite value, on any rank; without one, `at(rank)`.
  [[nodiscard]] Location at_culprit(const RankWindow& rank) const;
};

}  // namespace misstep::checker

#pragma once

// The history regrouped into one optimizer's windows, each with all ranks side by side.

#include <cstdint>
#include <initializer_list>
#include <map>
#include <optional>
#include <string>
#include <unordered_map>
#include <vector>

#include "harness/checker/ledger/composition.h"
#include "harness/checker/result.h"
#include "harness/history/events.h"

namespace misstep::checker {

/// A limit that refused nothing, a pause and extreme data leave a batch as a loop may meet it on any day.
bool disturbs(FaultKind kind);

/// The count of non-finite values in the weights and the optimizer's state.
std::int64_t poison_in(const history::State& state);

/// One attempt at a batch, at a part of it, or at one of its losses.
struct Pass {
  history::Forward forward;
  std::optional<history::Loss> loss;
  std::optional<history::Backward> backward;
  std::shared_ptr<Contribution> contribution;  ///< Set with `backward`.
  bool out_of_memory = false;
  bool bucket_had_left = false;  ///< When memory ran out.

  [[nodiscard]] bool bad_loss() const;
  [[nodiscard]] bool ran_backward() const { return backward && backward->completed; }
};

struct BatchRecord {
  history::Batch batch;
  std::vector<Pass> passes;
  std::vector<history::FaultFired> faults;
  std::optional<history::NonFinite> first_nonfinite;
  // Whichever optimizer the backward pass was for.
  bool ran_backward = false;
  bool gave_gradient = false;  ///< Other than zero.
  bool bad_gradient = false;

  bool out_of_memory_in_update = false;
  bool first_of_epoch = false;  ///< Of any but the run's first.
  bool last_of_epoch = false;   ///< Of any but the run's last.

  [[nodiscard]] std::int64_t number() const { return batch.batch; }
  [[nodiscard]] std::int64_t units() const;
  /// What it counts for, in a mean over units.
  [[nodiscard]] double weighted_units() const;
  /// The last that a forward pass got as far as. Null if none did.
  [[nodiscard]] const history::Loss* loss() const;
  [[nodiscard]] bool has_loss() const { return loss() != nullptr; }
  [[nodiscard]] bool bad_loss() const;
  [[nodiscard]] bool out_of_memory() const;
  /// It had a backward pass for this optimizer.
  [[nodiscard]] bool contributed() const;
  [[nodiscard]] bool has_fault(std::initializer_list<FaultKind> kinds) const;
  /// A fault struck it that may make its loss, or its gradient, non-finite.
  [[nodiscard]] bool bad_loss_injected() const;
  [[nodiscard]] bool bad_gradient_injected() const;
  [[nodiscard]] bool bad() const { return bad_loss() || bad_gradient || first_nonfinite; }
  [[nodiscard]] bool disturbed() const;
  [[nodiscard]] bool troubled() const { return bad() || disturbed(); }
  /// The user's file and line, or nothing.
  [[nodiscard]] std::string loss_source() const;
  [[nodiscard]] std::string forward_source() const;
};

struct Save {
  history::Checkpoint checkpoint;
  std::int64_t batch = 0;  ///< The last that had begun.

  /// In the built-in trainer.
  [[nodiscard]] bool is_of_best() const {
    return checkpoint.weights && checkpoint.weights->site == history::kSiteOfBest;
  }
};

/// What the ledger found in one rank's final gradient.
struct Weights {
  struct OfBatch {
    double weight = 0;  ///< The factor on the batch's mean loss, before clipping.
    std::int64_t units = 0;
    std::int64_t samples = 0;
    bool empty = true;
    double weighted_units = 0;
  };
  /// A gradient that an earlier update had seen.
  struct Stale {
    std::int64_t batch = 0;
    std::int64_t window = 0;
  };

  Composition composition;
  bool measured = false;                                     ///< Otherwise the two maps are empty.
  std::map<std::pair<int, std::int64_t>, OfBatch> of_batch;  ///< By rank and batch.
  std::unordered_map<const Contribution*, double> of_pass;
  std::optional<Stale> stale;
  bool one_term = true;  ///< Only then does the total mean anything.
  bool linear = true;    ///< Only then does any weight.

  [[nodiscard]] double of(int rank, const BatchRecord& batch) const;
  [[nodiscard]] double of(const Pass& pass) const;
  [[nodiscard]] double total() const;
  [[nodiscard]] bool has_gradient() const;
};

/// What one rank did in one window.
struct RankWindow {
  int rank = 0;
  std::vector<BatchRecord> batches;
  std::vector<history::FaultFired> faults;
  std::vector<Save> saves;
  std::optional<history::Metric> metric;  ///< Of an evaluation at its end. Only the built-in trainer's is read.
  /// As the last window left it, or as a drift in this one did.
  history::State before;
  /// Both are unset if the loop moved on without calling its optimizer, or did not get that far.
  std::optional<history::Gradient> gradient;
  std::optional<history::WindowEnd> end;
  Weights weights;
  double scale_at_start = 1;
  double scale = 1;
  double scale_after = 1;
  std::int64_t collectives = 0;  ///< Announced by its update.
  bool scale_drifted = false;
  bool out_of_memory_in_update = false;
  bool closed = false;         ///< The loop has dealt with it, one way or the other.
  bool applied = false;        ///< The weights or the optimizer's state changed. It is never the loop's word.
  bool repeats_batch = false;  ///< It is a further update after the batch of the window before.
  /// The weights, the optimizer's state or the scale are non-finite. What follows is an echo, not a new violation.
  bool poisoned_before = false;
  bool poisoned_after = false;
  /// Set if the rank began nothing after this window.
  std::optional<history::Ending> ending;

  [[nodiscard]] const history::State& after() const { return end ? end->state : before; }
  [[nodiscard]] std::int64_t size() const { return std::ssize(batches); }
  [[nodiscard]] bool stopped() const { return ending == history::Ending::stopped; }
  [[nodiscard]] bool out_of_memory() const;
  [[nodiscard]] bool crosses_epochs() const;
  /// The first backward pass that found a gradient which `zero_grad` had not reached. Null if none did.
  [[nodiscard]] const Pass* outlasted_clear() const;
  /// The accumulated gradient at the first look at it from batch `from` on. Null if there was none.
  [[nodiscard]] const history::Summary* opening_gradient(std::size_t from = 0) const;
  /// The norm or value that the unscaled gradient was clipped to.
  [[nodiscard]] std::optional<double> clip_limit() const;
  /// Of the gradient that the update read, unscaled and clipped.
  [[nodiscard]] double applied_norm() const { return gradient->held.norm * end->multiplier * end->clip; }
  /// The same before it was clipped.
  [[nodiscard]] double unclipped_norm() const;
  /// Where the optimizer was called.
  [[nodiscard]] std::string step_source() const { return gradient ? gradient->source.value_or("") : ""; }
  [[nodiscard]] const BatchRecord* find(std::int64_t batch) const;
};

struct Window {
  std::int64_t index = 0;
  std::vector<RankWindow> ranks;
  bool resumed = false;  ///< It is the first after a restart.
  bool quiet = false;    ///< No fault or bad value was in it, or just before it.

  /// Every rank closed it.
  [[nodiscard]] bool complete() const;
  [[nodiscard]] bool troubled() const;
  /// The ranks have the same batches in it, and step after the same collective.
  [[nodiscard]] bool in_step() const;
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
  /// At the first batch that was disturbed or bad, on any rank.
  [[nodiscard]] std::optional<Location> first_trouble() const;
  /// Where the loss of the batch at `where` was made.
  [[nodiscard]] std::string loss_source(const Location& where) const;
};

}  // namespace misstep::checker

#pragma once

// What the policy demands of each window, given the losses, gradients and failures that were seen in it. Where the
// policy leaves a choice to the loop, the ruling is the choice that the loop took.

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "harness/checker/policy/answers.h"
#include "harness/checker/policy/calendar.h"
#include "harness/checker/policy/known_policy.h"
#include "harness/checker/policy/running_rules.h"

namespace misstep::checker {

enum class Action {
  apply,
  skip,     ///< For its gradients, or because the policy drops it or all of its batches.
  discard,  ///< A tail that is never applied, or batches that were not for this optimizer.
  stop,     ///< The run ends before the window is decided.
  nothing,  ///< There was no batch, or the window is not the declared one, so there is nothing to hold it to.
};

struct Stop {
  std::string cause;
  std::optional<std::int64_t> at_batch;  ///< Set if the stop comes at once, and not at the window's end.
};

/// The ruling on one rank's window.
struct Ruling {
  Action action = Action::nothing;
  std::vector<bool> accepted;  ///< For each of the rank's batches: the policy keeps it.
  bool judged = false;         ///< Its gradient was up for an update, and so counts for the scaler.
  bool overflow = false;
  bool backs_off = false;            ///< It overflowed at a scale that can still fall.
  std::optional<double> spike_norm;  ///< The limit that a declared `spike` put on its finite gradient.
  bool spike = false;
  bool troubled = false;  ///< Something happened that a rule for stopping might count.
  /// An accepted batch's weight is its units over this, under `normalise: units`, and otherwise 1 over this.
  double divisor = 0;
  double next_scale = 1;
  std::optional<Stop> stop;
  /// The rank applied the window, or should have and the step was too small to change a bit.
  bool stepped = false;
  Answers answers;  ///< Of a program.
};

struct Rulings {
  std::vector<Ruling> ranks;
  bool replica_check_due = false;
  bool replicas_differ = false;  ///< In their weights or scales, after the window.
  bool evaluation_due = false;
  std::optional<float> validation_loss;  ///< Over all ranks, if they evaluated.
  bool is_best = false;
  // Where the workload is declared, a calendar says which batches the window has.
  DeclaredWindow declared;
  std::optional<Location> stray_batch;    ///< One that belongs to another window.
  std::optional<Location> missing_batch;  ///< One that never began, without an excuse.
  // Otherwise these are read from rank 0.
  std::optional<TailSeen> tail;
  std::optional<ScheduleOverSkip> over_skip;
};

class Specification {
 public:
  /// For the built-in trainer.
  Specification(const KnownPolicy& policy, const Calendar& calendar);
  /// For one optimizer of a program.
  Specification(const KnownPolicy& policy, const OptimizerProfile& profile, const Survey& survey, bool cut);

  /// Takes the windows in order. The rulings point into the window.
  Rulings rule(const Window& window, const std::optional<history::Start>& start);

 private:
  /// What one rank knows of its own window.
  struct Facts {
    bool has_batches = false;
    bool bad_loss = false;
    bool lost_to_memory = false;
    bool dropped = false;
    bool bad_gradient = false;
    std::optional<Stop> stop;
    double accepted_batches = 0;
    double accepted_units = 0;
  };
  struct Counters {
    ScalerModel scaler;
    std::int64_t patience = 0;
    std::int64_t patience_epoch = 0;
    std::int64_t windows_outside_band = 0;
    std::int64_t data_ended_in_epoch = -1;
    bool buffers_move = false;
    SpikeModel spikes;
    BackoffAllowance backoffs;
  };

  void compare_batches(const Window& window, const RankWindow& rank, Rulings& rulings);
  Facts gather(const RankWindow& rank, const DeclaredWindow& declared, bool mixes_samples, Ruling& ruling);
  [[nodiscard]] bool accepts(const BatchRecord& batch, bool mixes_samples, Facts& facts) const;
  void count_loss(const BatchRecord& batch, Counters& counters, Facts& facts) const;
  void enter_epoch(Counters& counters, std::int64_t epoch) const;
  [[nodiscard]] Facts as_known_to(const RankWindow& rank, const Window& window, const std::vector<Facts>& all) const;
  void decide(const Window& window, const RankWindow& rank, const Facts& facts, Rulings& rulings);
  [[nodiscard]] Action action_left_open(const Window& window, const RankWindow& rank, const Rulings& rulings) const;
  void judge_norm(const RankWindow& rank, Ruling& ruling);
  std::optional<Stop> count_evaluation(const Window& window, Rulings& rulings);
  bool counts_toward_patience(const RankWindow& rank, const Facts& facts, const Ruling& ruling);
  void apply_stop_rules(const RankWindow& rank, const Facts& facts, Ruling& ruling);

  const KnownPolicy& known_;
  const Policy& policy_;
  const Calendar* calendar_ = nullptr;
  const OptimizerProfile* profile_ = nullptr;
  std::optional<TailFinder> tails_;
  std::optional<SkipFollower> skips_;
  std::vector<Counters> counters_;
  EarlyStopModel early_stop_;
  std::int64_t next_batch_ = 0;
  bool derailed_ = false;
};

}  // namespace misstep::checker

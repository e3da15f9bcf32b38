#pragma once

// What the declared policy demands of each window, given the losses, gradients and failures that were seen in it.

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "harness/checker/calendar.h"
#include "harness/checker/scaler_model.h"
#include "harness/checker/window.h"

namespace misstep::checker {

enum class Action {
  apply,
  skip,     ///< For its gradients, or because the policy drops it or all of its batches.
  discard,  ///< A tail that is never applied.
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
  bool backs_off = false;  ///< It overflowed at a scale that can still fall.
  bool troubled = false;   ///< Something happened that a rule for stopping might count.
  /// An accepted batch's weight is its units over this, under `normalise: units`, and otherwise 1 over this.
  double divisor = 0;
  double next_scale = 1;
  std::optional<Stop> stop;
  /// The rank applied the window, or should have and the step was too small to change a bit.
  bool stepped = false;
};

struct Rulings {
  DeclaredWindow declared;
  std::vector<Ruling> ranks;
  std::optional<Location> stray_batch;    ///< One that belongs to another window.
  std::optional<Location> missing_batch;  ///< One that never began, without an excuse.
  bool replica_check_due = false;
  bool replicas_differ = false;  ///< In their weights or scales, after the window.
};

class Specification {
 public:
  Specification(const Scenario& scenario, const Calendar& calendar);

  /// Takes the windows in order. `mixes_samples` tells that the model's batches cannot be split.
  Rulings rule(const Window& window, bool mixes_samples);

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
  };

  void compare_batches(const Window& window, const RankWindow& rank, Rulings& rulings);
  Facts gather(const RankWindow& rank, const DeclaredWindow& declared, bool mixes_samples, Ruling& ruling);
  void enter_epoch(Counters& counters, std::int64_t batch) const;
  [[nodiscard]] Facts as_known_to(const RankWindow& rank, const Window& window, const std::vector<Facts>& all) const;
  void decide(const RankWindow& rank, const Facts& facts, const DeclaredWindow& declared, Ruling& ruling);
  void apply_stop_rules(const RankWindow& rank, const Facts& facts, Ruling& ruling);

  const Policy& policy_;
  const Calendar& calendar_;
  std::vector<Counters> counters_;
  std::int64_t next_batch_ = 0;
  bool derailed_ = false;
};

}  // namespace misstep::checker

#pragma once

#include <string_view>

#include "harness/checker/policy/scaler_model.h"
#include "harness/scenario/scenario.h"

namespace misstep::checker {

/// What a run is held to. A key is declared, or inferred from the clean run, or left to the loop.
struct KnownPolicy {
  const Scenario& scenario;
  /// Only a declared key's value binds the loop. The others' demand nothing, or are what the clean run showed.
  Policy values;
  /// Every key is declared and the workload too, as for the built-in trainer, so nothing is left to the loop.
  bool exhaustive = true;
  bool scaled = false;  ///< There is a loss scale that can move.

  [[nodiscard]] bool declares(std::string_view key) const { return exhaustive || scenario.program.declares(key); }
  /// Whether an overflow at this scale can be answered with a lower one.
  [[nodiscard]] bool can_back_off(double scale) const {
    return scaled && (exhaustive || declares("scaler.min") ? checker::can_back_off(values, scale) : scale > 1);
  }
  /// The scale is held to `values.scaler`.
  [[nodiscard]] bool models_scaler() const { return scaled && declares("scaler") && values.scaler; }
};

struct CleanRun;

/// `clean` is null for the built-in trainer.
KnownPolicy known_policy(const Scenario& scenario, const CleanRun* clean, std::int64_t optimizer);

}  // namespace misstep::checker

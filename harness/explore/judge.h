#pragma once

#include <string>
#include <vector>

#include "harness/engine/runner.h"

namespace misstep::explore {

struct Trial {
  /// Its `expect` holds what was excused.
  Scenario scenario;
  Result result;
  double seconds = 0;

  /// What made it fail: the properties that it violated or, without any, the name of its outcome.
  [[nodiscard]] std::vector<std::string> failures() const;
};

/// Runs a generated scenario, for which nobody has written what to expect. It is excused the `allowed` properties, a
/// crash if a rank was killed, and running out of memory if memory was withheld.
Trial run_trial(engine::Runner& runner, Scenario scenario, const std::vector<std::string>& allowed);

}  // namespace misstep::explore

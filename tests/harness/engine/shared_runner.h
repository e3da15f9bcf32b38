#pragma once

#include "harness/engine/runner.h"

namespace misstep::testing {

/// One worker serves all of a process's tests, as it serves all of a suite's scenarios.
inline Result run_scenario(const Scenario& scenario, const std::optional<engine::Keep>& keep = std::nullopt) {
  static engine::Runner runner(MISSTEP_WORKER_PROGRAM);
  return runner.run(scenario, keep);
}

}  // namespace misstep::testing

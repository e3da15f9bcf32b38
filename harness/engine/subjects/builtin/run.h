#pragma once

#include "harness/engine/subjects/builtin/worker.h"
#include "harness/history/run_folder.h"
#include "harness/scenario/scenario.h"

namespace misstep::engine {

struct Extras {
  bool tapes = false;  ///< Of the first launch.
  bool reference = false;
};

/// Runs a scenario's ranks once, until none can get any further or time runs out, and leaves none alive.
/// After a `restart` fault it launches them again, and in the end once more for the unbroken reference run.
/// The history is then in `folder.history()`. Every memory limit must be in bytes by now.
void supervise(Worker& worker, const Scenario& scenario, const history::RunFolder& folder, Extras extras);

}  // namespace misstep::engine

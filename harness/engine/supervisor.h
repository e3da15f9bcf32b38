#pragma once

#include "harness/engine/worker.h"
#include "harness/history/run_folder.h"
#include "harness/scenario/scenario.h"

namespace misstep::engine {

/// Runs a scenario's ranks once, until none can get any further or time runs out, and leaves none alive.
/// The history is then in `folder.history()`. Every memory limit must be in bytes by now.
void supervise(Worker& worker, const Scenario& scenario, const history::RunFolder& folder, bool record_tapes);

}  // namespace misstep::engine

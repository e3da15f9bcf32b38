#pragma once

#include <optional>
#include <string>

#include "harness/scenario/scenario.h"
#include "harness/worker/workloads/task.h"
#include "trainer/diagnose/diagnosis.h"

namespace misstep::worker {

/// Runs `pass` on a new copy of `model`, and names the operation that makes its first non-finite value.
/// The run under test is in the middle of that pass, and must not notice.
std::optional<std::string> find_op_on_model_copy(const Scenario& scenario, const workloads::Task& task,
                                                 const Model& model, const RecordedPass& pass);

}  // namespace misstep::worker

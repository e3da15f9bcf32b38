#pragma once

#include "harness/worker/workloads/task.h"

namespace misstep::workloads {

/// Seeded data that the workload's model can learn. It is made on demand, so an epoch may be of any length.
Task synthetic_task(const Workload& workload, std::uint64_t seed);

}  // namespace misstep::workloads

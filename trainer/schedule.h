#pragma once

#include <cstdint>

#include "trainer/policy.h"

namespace misstep {

/// The factor on the base learning rate at `step` (from 0) of a run of `steps` updates or epochs.
double schedule_factor(const SchedulePolicy& schedule, std::int64_t step, std::int64_t steps);

}  // namespace misstep

#pragma once

// The machine's memory, within the limits of this process's control group.

#include <cstdint>

namespace misstep::engine {

/// What programs can still take before `require_spare_memory` ends them.
std::int64_t spare_memory_bytes();

/// Throws std::runtime_error if so little is left that the machine would soon stall, or kill something.
void require_spare_memory();

/// How many processes the kernel has killed for want of memory since the machine started.
std::int64_t kills_for_memory();

}  // namespace misstep::engine

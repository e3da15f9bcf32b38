#pragma once

// Landlock denies the writes that get past the file shadow, as a static program's do.

#include <string_view>

namespace misstep::engine {

/// Names the folders that a program may write in, with colons between them. misstep-reaper reads it.
inline constexpr const char* kWritableVariable = "MISSTEP_WRITABLE";

/// Whether the kernel has one that can be used, as from Linux 5.19 on.
bool has_landlock();

/// For this process and all that it starts. False, with errno, if the kernel has Landlock and refused.
bool deny_writes_outside(std::string_view folders);

}  // namespace misstep::engine

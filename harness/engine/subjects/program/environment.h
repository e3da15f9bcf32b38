#pragma once

// The variables that keep a user's program from doing harm while it is tested.

#include <filesystem>
#include <string>

#include "harness/engine/child.h"

namespace misstep::engine::program {

/// Sends its writes to `shadow`, but for those to `scratch` and to the caches of downloaded models. Throws
/// std::runtime_error if the file shadow is not installed.
Variables file_shadow(const std::filesystem::path& shadow, const std::filesystem::path& scratch);

/// Turns experiment trackers off. One that cannot be turned off writes under `scratch`.
Variables without_trackers(const std::filesystem::path& scratch);

/// Has every Python call `start()` of the module `entry`.
Variables python_entry(const std::string& entry);

}  // namespace misstep::engine::program

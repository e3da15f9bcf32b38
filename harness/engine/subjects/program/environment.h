#pragma once

// The variables that bring misstep into a user's program, and keep that from doing harm.

#include <filesystem>
#include <string>

#include "harness/engine/child.h"

namespace misstep::engine::program {

/// Has every Python call `start()` of the module `entry`, also after a launcher has changed the environment. Throws
/// std::runtime_error if a library of ours is not installed.
Variables python_entry(const std::string& entry);

/// The same, unless `entry` is empty. It also sends the program's writes to `shadow`, but for those to `own`, and turns
/// experiment trackers off. Both folders are in the scratch space.
Variables guarded_entry(const std::string& entry, const std::filesystem::path& shadow,
                        const std::filesystem::path& own);
/// For a guarded entry's variables, and a scratch folder that several runs write to.
void leave_unguarded(const std::filesystem::path& folder, Variables& variables);

/// Throws std::runtime_error if the machine is running out of memory, or of scratch space.
void require_room();

}  // namespace misstep::engine::program

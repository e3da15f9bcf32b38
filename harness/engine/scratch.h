#pragma once

// Where runs keep their files: one folder under TMPDIR for the whole process. It has a cap, and goes on every exit.

#include <filesystem>

#include "harness/support/temporary_folder.h"

namespace misstep::engine {

/// It is made at the first call. Throws std::system_error.
const std::filesystem::path& scratch_root();

struct ScratchFolder : TemporaryFolder {
  ScratchFolder() : TemporaryFolder(scratch_root()) {}
};

/// Throws std::runtime_error if the scratch space has outgrown its cap, or its disk is all but full. Unless `now`, it
/// looks only as often as that costs little.
void require_scratch_room(bool now);

}  // namespace misstep::engine

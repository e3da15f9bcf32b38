#pragma once

#include <filesystem>
#include <vector>

#include "harness/checker/result.h"
#include "harness/history/codec.h"

namespace misstep::engine::program {

/// Looks for `# misstep: ignore[PROPERTY] REASON` at each finding's line, and alone on the line above it. False if it
/// adds none to `ignores`. A comment there that does not apply gets a note in `result`.
bool find_ignores(const std::filesystem::path& directory, Result& result, std::vector<history::Ignore>& ignores);

}  // namespace misstep::engine::program

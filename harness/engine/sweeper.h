#pragma once

#include <filesystem>

namespace misstep::engine {

/// Waits until its standard input closes, as it does however the engine ends, and then removes the scratch folder.
void sweep_after_engine(const std::filesystem::path& scratch);

}  // namespace misstep::engine

#pragma once

#include <filesystem>

namespace misstep::engine::program {

/// Adds to the real caches of the Hugging Face Hub, its data sets and torch.hub what a run has downloaded into
/// `shadow`, so that no later run must download it again. No real file is replaced. What cannot be added is left out.
void publish_downloads(const std::filesystem::path& shadow);

}  // namespace misstep::engine::program

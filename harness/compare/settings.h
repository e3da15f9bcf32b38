#pragma once

#include <span>
#include <vector>

#include "harness/compare/comparison.h"

namespace misstep::compare {

/// The keys whose values differ once presets are filled in. Keys that cannot change a run are left out.
std::vector<Setting> differing_settings(std::span<const Subject> subjects);

}  // namespace misstep::compare

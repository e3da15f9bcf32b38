#pragma once

// Whether two runs make the same updates. docs/compare.md states the rules.

#include "harness/compare/comparison.h"

namespace misstep::compare {

/// Reads both histories side by side, an update at a time, up to the first update that does not agree.
Pair judge_pair(const Subject& first, const Subject& second);

}  // namespace misstep::compare

#pragma once

#include <string>

#include "harness/scenario/document.h"
#include "harness/scenario/scenario.h"

namespace misstep {

/// Checks each key's name, type and range, and throws InputError. `check_scenario` checks how the values fit together.
Scenario read_scenario(const Node& document);

/// One line with every key written out, which `read_scenario` turns back into the same scenario.
std::string to_json(Scenario scenario);

/// A line for each key.
std::string to_json(Policy policy);

}  // namespace misstep

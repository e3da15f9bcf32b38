#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "harness/scenario/document.h"
#include "harness/scenario/scenario.h"

namespace misstep {

/// The outputs that a workload's model names, in the order of its forward pass.
std::vector<std::string> module_names(const Workload& workload);

/// Checks the names in `scenario`, and that its values fit together. Errors point into `document`, its source.
void check_scenario(const Scenario& scenario, const Node& document, const std::vector<std::string>& properties);

/// Throws InputError past the limits. `columns` are those of the workload's table, or 0.
void check_model_size(const Workload& workload, std::int64_t columns, const Node& document);

}  // namespace misstep

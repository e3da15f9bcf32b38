#pragma once

#include <map>
#include <string>

#include "reports/report.h"

namespace misstep::reports {

/// By dotted path under `trainer`, each value as JSON.
using PolicyBlock = std::map<std::string, std::string>;

/// As a scenario's `trainer` has it, on one line.
std::string nested_json(const PolicyBlock& policy);

/// `"trainer": {...}`, to copy into a scenario.
std::string trainer_block(const PolicyBlock& policy, std::size_t indent);

/// For each key of `trainer`: its value, and whether that is declared, inferred or unknown.
std::string policy_json(const Entry& entry);

}  // namespace misstep::reports

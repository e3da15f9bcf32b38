#pragma once

#include <string_view>

#include "harness/checker/checker.h"
#include "harness/scenario/scenario_json.h"
#include "harness/scenario/validation.h"

namespace misstep::testing {

/// A checked scenario from JSON, with `changes` laid over it.
inline Scenario scenario_of(std::string_view json, std::string_view changes = "{}") {
  Node document = parse_document(json, "test.json");
  merge(document, parse_document(changes, "changes.json"));
  Scenario scenario = read_scenario(document);
  check_scenario(scenario, document, checker::property_names());
  return scenario;
}

}  // namespace misstep::testing

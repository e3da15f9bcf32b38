#include "harness/checker/checker.h"
#include "harness/scenario/scenario_json.h"
#include "harness/scenario/validation.h"
#include "tests/harness/fuzz/json_mutator.h"

// As `misstep check` does.
extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  using namespace misstep;
  try {
    const auto history = history::History::from_text(fuzzing::text_of(data, size));
    const Node document = parse_document(history.header().scenario, "history:1", /*has_lines=*/false);
    const Scenario scenario = read_scenario(document);
    check_scenario(scenario, document, checker::property_names());
    const Result result = checker::check(scenario, history, size % 4 == 0 ? &history : nullptr);
    fuzzing::demand(result.properties.size() == checker::property_names().size(), "a property has no verdict");
  } catch (const InputError&) {
    return 0;
  }
  return 0;
}

#include "harness/checker/checker.h"
#include "harness/scenario/scenario_json.h"
#include "harness/scenario/validation.h"
#include "tests/harness/fuzz/json_mutator.h"

namespace misstep {
namespace {

Result result_of(const Scenario& scenario, const history::History& history, bool as_own_rerun) {
  history::History whole = history;
  if (as_own_rerun) whole.add_run(history::Role::rerun, history);
  return checker::check(scenario, whole);
}

}  // namespace
}  // namespace misstep

// As `misstep check` does.
extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  using namespace misstep;
  try {
    const auto history = history::History::from_text(fuzzing::text_of(data, size));
    const Node document = parse_document(history.header().scenario, "history:1", /*has_lines=*/false);
    const Scenario scenario = read_scenario(document);
    check_scenario(scenario, document, checker::property_names());
    const Result result = result_of(scenario, history, /*as_own_rerun=*/size % 4 == 0);
    fuzzing::demand(result.properties.size() == checker::property_names().size(), "a property has no verdict");
  } catch (const InputError&) {
    return 0;
  }
  return 0;
}

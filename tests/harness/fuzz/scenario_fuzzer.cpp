#include <optional>

#include "harness/checker/checker.h"
#include "harness/scenario/inheritance.h"
#include "harness/scenario/scenario_json.h"
#include "harness/scenario/validation.h"
#include "harness/support/encoding.h"
#include "tests/harness/fuzz/json_mutator.h"

namespace misstep {
namespace {

/// As the loader does, but for `extends` and `data`, which would open other files.
std::optional<Scenario> last_scenario_in(std::string bytes) {
  try {
    Node document = parse_document(to_utf8(std::move(bytes), {"fuzz.json"}), "fuzz.json");
    if (!document.is<Node::Object>()) return std::nullopt;
    fold_keys(document);
    const Node last = std::move(expand(std::move(document), {}).back().document);
    Scenario scenario = read_scenario(last);
    check_scenario(scenario, last, checker::property_names());
    return scenario;
  } catch (const InputError&) {
    return std::nullopt;
  }
}

}  // namespace
}  // namespace misstep

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  using namespace misstep;
  const std::optional<Scenario> scenario = last_scenario_in(fuzzing::text_of(data, size));
  if (!scenario) return 0;
  // This is how it reaches the worker and the history.
  const std::string written = to_json(*scenario);
  fuzzing::demand(to_json(read_scenario(parse_document(written, "written.json"))) == written,
                  "the scenario changed when it was written out");
  return 0;
}

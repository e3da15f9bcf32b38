#include <memory>

#include "harness/capsule/running.h"
#include "harness/checker/checker.h"
#include "harness/cli/commands.h"
#include "harness/cli/real_run.h"
#include "harness/cli/suite_options.h"
#include "harness/engine/subjects/program/environment.h"
#include "harness/scenario/inheritance.h"
#include "harness/scenario/scenario_json.h"
#include "harness/scenario/validation.h"
#include "harness/support/secrets.h"
#include "harness/support/text.h"

namespace misstep::cli {
namespace {

struct ProtectOptions {
  std::optional<std::string> out;
  SuiteOptions suite;
  std::vector<std::string> command;
};

bool sets_key(std::string_view assignment, const std::string& key) {
  return assignment.starts_with(key + "=") || assignment.starts_with(key + ".");
}

/// The keys are read and checked as those of a scenario with `protect` are.
Scenario settings_of(const ProtectOptions& options) {
  for (const std::string& assignment : options.suite.sets) {
    if (sets_key(assignment, "trainer.patience") || sets_key(assignment, "trainer.spike")) continue;
    throw InputError({"--set " + shell_word(hide_secrets(assignment))},
                     "`protect` can impose only trainer.patience and trainer.spike",
                     "for example: --set trainer.patience.limit=20");
  }
  const Place place{"the command"};
  Node document{.value = Node::Object{}, .place = place};
  Node program{.value = Node::List{}, .place = place};
  program.children.push_back({.value = options.command.front(), .place = place});
  merge_at(document, "command", place, program);
  merge_at(document, "protect", place, {.value = true, .place = place});
  document = expand(document, overrides_of(options.suite)).front().document;
  Scenario scenario = read_scenario(document);
  check_scenario(scenario, document, checker::property_names());
  return scenario;
}

int protect(const ProtectOptions& options) {
  auto variables = engine::program::python_entry("misstep.protection");
  variables["MISSTEP_PROTECT_SCENARIO"] = to_json(settings_of(options));
  const std::filesystem::path folder = prepare_real_run(options.out, options.command, "protected");
  variables["MISSTEP_PROTECT"] = std::filesystem::absolute(folder).lexically_normal().string();
  capsule::become({.words = options.command, .variables = std::move(variables)});
}

}  // namespace

Action protect_command(Arguments& arguments) {
  const auto options = std::make_shared<ProtectOptions>();
  arguments.repeatable("--set", "KEY=VALUE", options->suite.sets,
                       "Set trainer.patience or trainer.spike, as in trainer.patience.limit=20; may be repeated");
  arguments.option("--out", "DIR", options->out, "Where to save capsules (default: misstep-out)");
  arguments.trailing_command(options->command);
  return [options] { return protect(*options); };
}

}  // namespace misstep::cli

#include "harness/checker/checker.h"
#include "harness/cli/commands.h"
#include "harness/cli/output.h"
#include "harness/cli/suite_options.h"
#include "harness/cli/tolerance.h"
#include "harness/scenario/scenario_json.h"
#include "harness/scenario/validation.h"
#include "harness/support/stopwatch.h"

namespace misstep::cli {
namespace {

struct CheckOptions {
  std::string history;
  std::optional<std::string> rerun;
  OutputOptions output;
  Tolerance tolerance;
};

int check(CheckOptions& options) {
  const Stopwatch watch;
  options.tolerance.load_baseline();
  auto history = history::History::from_file(options.history);
  const Node document = parse_document(history.header().scenario, options.history + ":1", /*has_lines=*/false);
  Scenario scenario = read_scenario(document);
  check_scenario(scenario, document, checker::property_names());
  if (scenario.name.empty()) scenario.name = std::filesystem::path(options.history).stem().string();

  std::vector<std::filesystem::path> inputs{options.history};
  std::string replay = "misstep check " + path_word(options.history);
  if (options.rerun) {
    const auto rerun = history::History::from_file(*options.rerun);
    if (rerun.header().scenario != history.header().scenario) {
      throw InputError({*options.rerun, 1}, "this is a history of another scenario than " + options.history);
    }
    history.add_run(history::Role::rerun, rerun);
    inputs.emplace_back(*options.rerun);
    replay += " --rerun " + path_word(*options.rerun);
  }

  Output output(options.output, {scenario.name}, inputs);
  Result result = checker::check(scenario, history);
  options.tolerance.apply(result, /*by_kind=*/history.header().standard_case.value_or(false));
  replay += options.tolerance.as_typed();
  output.add(0, {scenario, std::move(result), watch.seconds(), replay, options.history});
  return output.finish(history.header().torch, watch.seconds());
}

}  // namespace

Action check_command(Arguments& arguments) {
  const auto options = std::make_shared<CheckOptions>();
  arguments.positional("HISTORY", options->history, "A .jsonl file, as `run` and `test` keep with --history");
  arguments.option("--rerun", "FILE", options->rerun, "A second run's history, where HISTORY holds none");
  options->output.declare(arguments);
  options->tolerance.declare(arguments);
  return [options] { return check(*options); };
}

}  // namespace misstep::cli

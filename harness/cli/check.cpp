#include "harness/checker/checker.h"
#include "harness/checker/script/judge.h"
#include "harness/cli/commands.h"
#include "harness/cli/output.h"
#include "harness/cli/suite_options.h"
#include "harness/scenario/scenario_json.h"
#include "harness/scenario/validation.h"
#include "harness/support/stopwatch.h"

namespace misstep::cli {
namespace {

struct CheckOptions {
  std::string history;
  std::optional<std::string> rerun;
  OutputOptions output;
};

Result check_program_history(const Scenario& scenario, const history::History& history, const history::History* rerun) {
  const checker::script::Study run(history, scenario.trainer.ranks);
  std::optional<checker::script::Study> again;
  if (rerun != nullptr) again.emplace(*rerun, scenario.trainer.ranks);
  return checker::script::judge(scenario, run, {.rerun = again ? &*again : nullptr});
}

int check(const CheckOptions& options) {
  const Stopwatch watch;
  const auto history = history::History::from_file(options.history);
  const Node document = parse_document(history.header().scenario, options.history + ":1", /*has_lines=*/false);
  Scenario scenario = read_scenario(document);
  check_scenario(scenario, document, checker::property_names());
  if (scenario.name.empty()) scenario.name = std::filesystem::path(options.history).stem().string();

  std::vector<std::filesystem::path> inputs{options.history};
  std::string replay = "misstep check " + path_word(options.history);
  std::optional<history::History> rerun;
  if (options.rerun) {
    rerun = history::History::from_file(*options.rerun);
    if (rerun->header().scenario != history.header().scenario) {
      throw InputError({*options.rerun, 1}, "this is a history of another scenario than " + options.history);
    }
    inputs.emplace_back(*options.rerun);
    replay += " --rerun " + path_word(*options.rerun);
  }

  Output output(options.output, {scenario.name}, inputs);
  Result result =
      (scenario.program ? check_program_history : checker::check)(scenario, history, rerun ? &*rerun : nullptr);
  output.add(0, {scenario, std::move(result), watch.seconds(), replay, options.history});
  return output.finish(history.header().torch, watch.seconds());
}

}  // namespace

Action check_command(Arguments& arguments) {
  const auto options = std::make_shared<CheckOptions>();
  arguments.positional("HISTORY", options->history, "A .jsonl file, as `run --history` keeps");
  arguments.option("--rerun", "FILE", options->rerun, "A second run's history, for rerun-identical");
  options->output.declare(arguments);
  return [options] { return check(*options); };
}

}  // namespace misstep::cli

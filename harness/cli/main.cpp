#include <CLI/CLI.hpp>
#include <iostream>

#include "harness/cli/commands.h"
#include "harness/support/text.h"

namespace misstep::cli {
namespace {

void add_output_options(CLI::App& command, OutputOptions& options) {
  command.add_option("--report", options.report, "Write a JSON report")->type_name("FILE");
  command.add_option("--junit", options.junit, "Write a JUnit report")->type_name("FILE");
  command.add_flag("-v,--verbose", options.verbose, "Tell the story of passing scenarios too");
}

/// For an option that may be repeated. CLI11's own would take a value in brackets for a list.
void add_repeatable(CLI::App& command, const std::string& name, const std::string& type,
                    std::vector<std::string>& values, const std::string& help) {
  command.add_option_function<std::string>(
             name, [&](const std::string& value) { values.push_back(value); }, help)
      ->type_name(type)
      ->trigger_on_parse();
}

void add_selection_options(CLI::App& command, SuiteOptions& options) {
  add_repeatable(command, "--filter", "GLOB", options.filters, "Only scenarios whose name matches; may be repeated");
  add_repeatable(command, "--tag", "TAG", options.tags, "Only scenarios with this tag; may be repeated");
  command.add_option("--shard", options.shard, "Only the I-th of N parts, from 1")->type_name("I/N");
}

void add_run_options(CLI::App& command, RunOptions& options) {
  SuiteOptions& suite = options.suite;
  command.add_option("PATH", suite.paths, "Scenario files and folders (default: the shipped suite)")->type_name("");
  add_output_options(command, options.output);
  add_selection_options(command, suite);
  add_repeatable(command, "--set", "KEY=VALUE", suite.sets,
                 "Override a key, such as trainer.precision=fp16; may be repeated");
  command.add_option("--seed", suite.seed, "Override every scenario's seed")->type_name("N");
  command.add_option("--device", suite.device, "The device for scenarios that name none (default: cpu)")
      ->type_name("cpu|cuda");
  command.add_option("--timeout", suite.timeout, "The limit for one run of a scenario (default: 300)")
      ->type_name("SECONDS");
  command.add_option("-j,--jobs", options.jobs, "Scenarios to run at once (default: one for each core)")
      ->type_name("N")
      ->check(CLI::Range(1, 1024).description(""));
  CLI::Option* history =
      command.add_option("--history", options.history, "Keep histories and checkpoints here")->type_name("DIR");
  command.add_flag("--tape", options.tape, "Also keep a tape of each rank, to run it alone under gdb")->needs(history);
}

/// CLI11 names what it did not expect, and has no guess at what was meant.
std::string near_miss(const CLI::App& app, const std::vector<std::string>& arguments) {
  const std::vector<CLI::App*> chosen = app.get_subcommands();
  std::vector<std::string> known;
  if (chosen.empty()) {
    for (const CLI::App* command : app.get_subcommands({})) known.push_back(command->get_name());
    return suggest(arguments.empty() ? "" : arguments[0], known);
  }
  for (const CLI::Option* option : chosen[0]->get_options()) {
    for (const std::string& name : option->get_lnames()) known.push_back("--" + name);
  }
  for (const std::string& argument : arguments) {
    const std::string name = argument.substr(0, argument.find('='));
    if (name.starts_with("--") && std::ranges::find(known, name) == known.end()) return suggest(name, known);
  }
  return "`misstep " + chosen[0]->get_name() + " --help` shows the options";
}

int dispatch(int count, char** values) {
  CLI::App app("Breaks a training loop on purpose, and checks what the loop did about it.", "misstep");
  app.set_version_flag("--version", "misstep " MISSTEP_VERSION);
  app.require_subcommand(1);
  app.footer("Exit codes: 0 all passed; 1 something failed; 2 bad usage or input; 3 inconclusive, or nothing ran.");

  RunOptions run_options;
  CLI::App* run_command = app.add_subcommand("run", "Run scenarios");
  add_run_options(*run_command, run_options);

  CheckOptions check_options;
  CLI::App* check_command = app.add_subcommand("check", "Judge a stored history");
  check_command->add_option("HISTORY", check_options.history, "A .jsonl file, as `run --history` keeps")
      ->type_name("")
      ->required();
  check_command->add_option("--rerun", check_options.rerun, "A second run's history, for rerun-identical")
      ->type_name("FILE");
  add_output_options(*check_command, check_options.output);

  SuiteOptions list_options;
  CLI::App* list_command = app.add_subcommand("list", "List scenarios, faults, properties, presets or defects");
  list_command->add_option("WHAT", list_options.paths, "One of those five, or scenario files and folders")
      ->type_name("");
  add_selection_options(*list_command, list_options);

  std::string name;
  CLI::App* explain_command = app.add_subcommand("explain", "Explain anything that `list` shows");
  explain_command->add_option("NAME", name, "Its name")->type_name("")->required();

  try {
    app.parse(count, values);
  } catch (const CLI::Success& request) {
    return app.exit(request);
  } catch (const CLI::ParseError& error) {
    const bool unknown_command = app.get_subcommands().empty() && count > 1;
    std::cerr << "error: " << (unknown_command ? "unknown command " + in_quotes(values[1]) : printable(error.what()))
              << "\n  " << near_miss(app, {values + 1, values + count}) << '\n';
    return kBadInput;
  }
  if (*run_command) return run(run_options);
  if (*check_command) return check(check_options);
  return *list_command ? list(list_options) : explain(name);
}

}  // namespace
}  // namespace misstep::cli

int main(int count, char** values) {
  using namespace misstep;
  try {
    return cli::dispatch(count, values);
  } catch (const std::exception& error) {
    std::cerr << "error: " << printable(error.what(), /*keep_newlines=*/true) << '\n';
    return dynamic_cast<const InputError*>(&error) != nullptr ? cli::kBadInput : cli::kInconclusive;
  }
}

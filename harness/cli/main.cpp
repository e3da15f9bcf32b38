#include <CLI/CLI.hpp>
#include <array>
#include <iostream>

#include "harness/cli/commands.h"
#include "harness/support/text.h"

namespace misstep::cli {
namespace {

struct Command {
  const char* name;
  const char* help;
  Action (*declare)(Arguments&);
};

constexpr std::array kCommands{
    Command{"run", "Run scenarios", run_command},
    Command{"test", "Learn a training script's loop, and run the standard faults on it", test_command},
    Command{"explore", "Search for a fault plan that breaks a loop, and shrink it", explore_command},
    Command{"watch", "Run a training script, and save a capsule at its first NaN", watch_command},
    Command{"protect", "Run a training script, and skip the updates that would poison it", protect_command},
    Command{"replay", "Run a capsule or a report's failures again, and name the first bad operation", replay_command},
    Command{"compare", "Run configurations on the same data and faults, side by side", compare_command},
    Command{"check", "Judge a stored history", check_command},
    Command{"list", "List scenarios, faults, properties, presets or defects", list_command},
    Command{"explain", "Explain anything that `list` shows", explain_command},
};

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
    if (argument == "--") break;
    const std::string name = argument.substr(0, argument.find('='));
    if (name.starts_with("--") && std::ranges::find(known, name) == known.end()) return suggest(name, known);
  }
  return "`misstep " + chosen[0]->get_name() + " --help` shows the options";
}

int dispatch(const std::vector<std::string>& words) {
  CLI::App app("Breaks a training loop on purpose, and checks what the loop did about it.", "misstep");
  app.set_version_flag("--version", "misstep " MISSTEP_VERSION);
  app.require_subcommand(1);
  app.footer("Exit codes: 0 all passed; 1 something failed; 2 bad usage or input; 3 inconclusive, or nothing ran.");

  std::vector<Arguments> arguments;
  std::map<std::string, Action> actions;
  for (const Command& command : kCommands) {
    actions[command.name] = command.declare(arguments.emplace_back(*app.add_subcommand(command.name, command.help)));
  }
  try {
    Arguments::parse(app, arguments, words);
  } catch (const CLI::Success& request) {
    return app.exit(request);
  } catch (const CLI::ParseError& error) {
    const bool unknown_command = app.get_subcommands().empty() && !words.empty();
    std::cerr << "error: " << (unknown_command ? "unknown command " + in_quotes(words[0]) : printable(error.what()))
              << "\n  " << near_miss(app, words) << '\n';
    return kBadInput;
  }
  return actions.at(app.get_subcommands()[0]->get_name())();
}

}  // namespace
}  // namespace misstep::cli

int main(int count, char** values) {
  using namespace misstep;
  try {
    return cli::dispatch({values + 1, values + count});
  } catch (const std::exception& error) {
    std::cerr << "error: " << printable(error.what(), /*keep_newlines=*/true) << '\n';
    return dynamic_cast<const InputError*>(&error) != nullptr ? cli::kBadInput : cli::kInconclusive;
  }
}

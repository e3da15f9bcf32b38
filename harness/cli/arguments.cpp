#include "harness/cli/arguments.h"

#include <CLI/CLI.hpp>
#include <algorithm>

#include "harness/support/input_error.h"

namespace misstep::cli {

void Arguments::flag(const std::string& name, bool& value, const std::string& help) {
  command_->add_flag(name, value, help);
}

void Arguments::option(const std::string& name, const std::string& type, std::optional<std::string>& value,
                       const std::string& help) {
  command_->add_option(name, value, help)->type_name(type);
}

void Arguments::number(const std::string& name, std::optional<int>& value, int low, int high, const std::string& help) {
  command_->add_option(name, value, help)->type_name("N")->check(CLI::Range(low, high).description(""));
}

void Arguments::repeatable(const std::string& name, const std::string& type, std::vector<std::string>& values,
                           const std::string& help) {
  // CLI11's own would take a value in brackets for a list.
  command_->add_option_function<std::string>(
              name, [&](const std::string& value) { values.push_back(value); }, help)
      ->type_name(type)
      ->trigger_on_parse();
}

void Arguments::positional(const std::string& name, std::string& value, const std::string& help) {
  command_->add_option(name, value, help)->type_name("")->required();
}

void Arguments::positionals(const std::string& name, std::vector<std::string>& values, const std::string& help) {
  command_->add_option(name, values, help)->type_name("");
}

void Arguments::trailing_command(std::vector<std::string>& words) {
  trailing_ = &words;
  command_->usage("misstep " + command_->get_name() + " [OPTIONS] -- COMMAND...");
  command_->prefix_command();
  needs_trailing_ = true;
}

void Arguments::optional_trailing_command(std::vector<std::string>& words) {
  trailing_ = &words;
  command_->usage("misstep " + command_->get_name() + " [OPTIONS] PATH [-- COMMAND...]");
}

void Arguments::needs(const std::string& option, const std::string& other) {
  command_->get_option(option)->needs(command_->get_option(other));
}

void Arguments::parse(CLI::App& app, std::vector<Arguments>& commands, std::vector<std::string> words) {
  const auto chosen = std::ranges::find_if(commands, [&](const Arguments& command) {
    return command.trailing_ != nullptr && !words.empty() && command.command_->get_name() == words[0];
  });
  if (const auto dashes = std::ranges::find(words, "--"); chosen != commands.end() && dashes != words.end()) {
    chosen->trailing_->assign(dashes + 1, words.end());
    chosen->command_->prefix_command(false);
    words.erase(dashes, words.end());
  }
  std::ranges::reverse(words);
  app.parse(words);
  if (chosen == commands.end() || !chosen->needs_trailing_ || !chosen->trailing_->empty()) return;
  const std::string name = "misstep " + chosen->command_->get_name();
  throw InputError({name}, "the training command must follow `--`", "for example: " + name + " -- python train.py");
}

}  // namespace misstep::cli

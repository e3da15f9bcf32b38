#pragma once

#include <filesystem>
#include <map>
#include <optional>
#include <string>
#include <vector>

namespace misstep::capsule {

/// Changes to the environment. Nothing removes the variable.
using Variables = std::map<std::string, std::optional<std::string>>;

/// A program and its arguments. No shell ever sees them.
struct Command {
  std::vector<std::string> words;
  std::filesystem::path folder;  ///< Empty for this process's.
  Variables variables;
};

/// Turns this process into the command. Throws InputError if it cannot be started.
[[noreturn]] void become(const Command& command);

struct Ending {
  bool timed_out = false;
  std::string text;  ///< Such as "exited with code 1".
};

/// Runs the command with no input and its output in `log`, until it ends, `done` exists or the time is up. Then it
/// kills all that the command started. Throws engine::Interrupted.
Ending run_quietly(const Command& command, const std::filesystem::path& log, const std::filesystem::path& done,
                   std::optional<double> timeout_seconds);

/// Gives the command the terminal, and Ctrl-C with it, and waits for it.
void run_interactively(const Command& command);

/// Throws InputError unless the command's program can be started.
void require_program(const Command& command);

}  // namespace misstep::capsule

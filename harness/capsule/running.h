#pragma once

#include <filesystem>
#include <optional>
#include <string>

#include "harness/engine/process.h"

namespace misstep::capsule {

using engine::Invocation;
using engine::Variables;

/// Turns this process into the command. Throws InputError if it cannot be started.
[[noreturn]] void become(const Invocation& command);

struct Ending {
  bool timed_out = false;
  std::string text;  ///< Such as "exited with code 1". Empty if it did not end by itself.
};

/// Runs the command with no input and its output in `log`, until it ends, `done` exists or the time is up. Then it
/// kills all that the command started. Throws engine::Interrupted, and what `require_room` throws meanwhile.
Ending run_quietly(const Invocation& command, const std::filesystem::path& log, const std::filesystem::path& done,
                   std::optional<double> timeout_seconds, void (*require_room)() = nullptr);

/// Gives the command the terminal, and Ctrl-C with it, and waits for it.
void run_interactively(const Invocation& command);

/// Throws InputError unless the command's program can be started.
void require_program(const Invocation& command);

}  // namespace misstep::capsule

#include <unistd.h>

#include <filesystem>
#include <iostream>
#include <memory>

#include "harness/cli/commands.h"
#include "harness/engine/capsule/launch.h"
#include "harness/support/input_error.h"
#include "harness/support/text.h"

namespace misstep::cli {
namespace {

struct WatchOptions {
  std::optional<std::string> out;
  std::vector<std::string> command;
};

/// The folder is made only when a capsule is saved, which may be days from now. Nothing of this stops the run.
void warn_if_unwritable(const std::filesystem::path& folder) {
  std::error_code ignored;
  std::filesystem::path existing = std::filesystem::absolute(folder);
  while (!std::filesystem::exists(existing, ignored) && existing.has_relative_path()) existing = existing.parent_path();
  const bool is_folder = std::filesystem::is_directory(existing, ignored);
  if (is_folder && access(existing.c_str(), W_OK | X_OK) == 0) return;
  std::cerr << "misstep: warning: no capsule can be saved in " << printable(folder.string()) << ", since "
            << printable(existing.string()) << (is_folder ? " cannot be written" : " is not a folder") << '\n';
}

int watch(const WatchOptions& options) {
  const std::filesystem::path folder = options.out.value_or("misstep-out");
  if (folder.empty()) throw InputError({"--out ''"}, "the path is empty");
  warn_if_unwritable(folder);
  // With no process in between, the terminal, the signals and the exit code are the command's own.
  capsule::become({.words = options.command, .variables = capsule::watch_variables(folder)});
}

}  // namespace

Action watch_command(Arguments& arguments) {
  const auto options = std::make_shared<WatchOptions>();
  arguments.option("--out", "DIR", options->out, "Where to save the capsule (default: misstep-out)");
  arguments.trailing_command(options->command);
  return [options] { return watch(*options); };
}

}  // namespace misstep::cli

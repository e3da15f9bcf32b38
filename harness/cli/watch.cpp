#include <memory>

#include "harness/capsule/launch.h"
#include "harness/cli/commands.h"
#include "harness/cli/real_run.h"

namespace misstep::cli {
namespace {

struct WatchOptions {
  std::optional<std::string> out;
  std::vector<std::string> command;
};

int watch(const WatchOptions& options) {
  const std::filesystem::path folder = prepare_real_run(options.out, options.command, "watched");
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

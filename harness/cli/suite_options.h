#pragma once

#include <string>
#include <vector>

#include "harness/cli/commands.h"
#include "harness/scenario/suite.h"

namespace misstep::cli {

struct SuiteOptions {
  std::vector<std::string> paths;
  std::vector<std::string> filters;
  std::vector<std::string> tags;
  std::vector<std::string> sets;
  std::optional<std::string> shard;
  std::optional<std::string> seed;
  std::optional<std::string> device;
  std::optional<std::string> timeout;

  /// --filter, --tag and --shard.
  void declare_selection(Arguments& arguments);
  /// --set, --seed, --device and --timeout.
  void declare_overrides(Arguments& arguments);
};

void declare_jobs(Arguments& arguments, std::optional<int>& jobs);
/// The default of --jobs.
int available_cores();

std::vector<Override> overrides_of(const SuiteOptions& options);
/// Those options as they were typed, each after a space.
std::string typed_overrides(const SuiteOptions& options);

/// Every scenario under the paths, or in the shipped suite if there is none, with the overrides laid over it.
std::vector<SuiteEntry> load_scenarios(const SuiteOptions& options);

Selector selector_of(const SuiteOptions& options);

/// The shell command that runs one scenario as `options` did.
std::string command_to_repeat(const SuiteEntry& entry, const SuiteOptions& options);

/// A path as a word that no command takes for an option.
std::string path_word(const std::string& path);

}  // namespace misstep::cli

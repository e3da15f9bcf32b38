#pragma once

#include <string>
#include <vector>

#include "harness/cli/commands.h"
#include "harness/scenario/suite.h"

namespace misstep::cli {

/// Every scenario under the paths, or in the shipped suite if there is none, with the overrides laid over it.
std::vector<SuiteEntry> load_scenarios(const SuiteOptions& options);

Selector selector_of(const SuiteOptions& options);

/// The shell command that runs one scenario as `options` did.
std::string replay_command(const SuiteEntry& entry, const SuiteOptions& options);

/// A path as a word that no command takes for an option.
std::string path_word(const std::string& path);

}  // namespace misstep::cli

#pragma once

// Which runs a comparison needs, and what to call them.

#include <filesystem>
#include <string>
#include <vector>

#include "harness/scenario/suite.h"

namespace misstep::compare {

struct Contender {
  SuiteEntry entry;  ///< Its name is unique among all contenders.
  std::string label;
  std::string assignment;  ///< What --set needs to run it alone, beside the user's own overrides. May be empty.
};

/// Two contenders or more, each to be compared with the first.
struct Heat {
  std::string name;
  std::vector<Contender> contenders;
};

/// From "safe,lightning" or "all". Throws InputError.
std::vector<std::string> parse_presets(const std::string& list);

/// With two presets or more, a heat for each scenario. Otherwise one heat of all the scenarios. Throws InputError.
std::vector<Heat> line_up(const std::vector<std::filesystem::path>& paths, const std::vector<Override>& overrides,
                          const Selector& selector, const std::vector<std::string>& preset_names);

}  // namespace misstep::compare

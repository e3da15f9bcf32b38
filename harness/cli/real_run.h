#pragma once

// What `watch` and `protect` share: each becomes the user's own training command.

#include <filesystem>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace misstep::cli {

/// Gives the folder for capsules, and warns of what would keep the run from being `done` to, as in "watched".
std::filesystem::path prepare_real_run(const std::optional<std::string>& out, const std::vector<std::string>& command,
                                       std::string_view done);

}  // namespace misstep::cli

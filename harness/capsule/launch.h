#pragma once

#include <filesystem>
#include <optional>
#include <string>

#include "harness/capsule/running.h"

namespace misstep::capsule {

/// Where misstep keeps its private records for this user.
std::filesystem::path state_folder();

/// Whether nobody but this user can have written it.
bool only_ours(const std::filesystem::path& path);

/// The variables that make any Python, and any program on the trainer library, save a capsule into `folder`.
Variables watch_variables(const std::filesystem::path& folder);

/// How the script was started, from the record of that name which `misstep watch` left for this user. Nothing if there
/// is none that only this user could have written.
std::optional<Invocation> recorded_launch(const std::string& name);

}  // namespace misstep::capsule

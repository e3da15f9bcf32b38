#pragma once

#include <filesystem>
#include <memory>
#include <vector>

#include "harness/engine/subjects/program/launcher.h"

namespace misstep::engine::program {

/// Where such a run listens, in its folder.
inline constexpr const char* kPreparedSocket = "prepared.socket";

/// A run that has loaded its model, prepared its data and, where that is safe, run the batches before the first fault.
/// It waits there, and cases are forked from it.
class PreparedStart {
 public:
  /// Returns once it waits, or has found no safe place to. Throws Interrupted, and std::runtime_error.
  PreparedStart(Launcher& launcher, const Scenario& scenario, const Plan& plan);

  [[nodiscard]] const std::filesystem::path& folder() const { return folder_.path(); }
  [[nodiscard]] bool is_waiting() const { return std::filesystem::exists(folder() / kPreparedSocket); }

 private:
  ScratchFolder folder_;
  std::vector<std::unique_ptr<Process>> processes_;
};

/// Gives a case's folder a copy of what the prepared run has written. Throws std::system_error.
void copy_prepared_files(const std::filesystem::path& prepared, const std::filesystem::path& folder);

}  // namespace misstep::engine::program

#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "harness/checker/result.h"
#include "harness/support/input_error.h"

namespace misstep::capsule {

/// One run of a JSON report.
struct StoredRun {
  Scenario scenario;  ///< Its name, its `about` and its tags, and as many ranks as its batches show.
  Result result;
  double seconds = 0;
  std::string replay;
  std::optional<std::string> policy;  ///< As JSON.
};

struct StoredReport {
  std::string torch_version;
  std::vector<StoredRun> runs;
};

/// Throws InputError unless the file is a report.
StoredReport read_report(const std::filesystem::path& path);

/// The arguments of a run's `replay` command, which a shell would quote but must never see. Throws InputError at
/// `place` unless it is one of misstep's own commands that only run and judge.
std::vector<std::string> replay_arguments(std::string_view command, const Place& place);

}  // namespace misstep::capsule

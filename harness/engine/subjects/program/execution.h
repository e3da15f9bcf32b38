#pragma once

#include <filesystem>
#include <memory>
#include <optional>
#include <string>

#include "harness/checker/script/course.h"
#include "harness/engine/subjects/program/launcher.h"

namespace misstep::engine::program {

/// Where the probe ends a run: after `batches` and `updates` or, from `least_batches` on, after `seconds`.
struct Horizon {
  std::int64_t batches = 0;
  std::int64_t updates = 0;
  std::int64_t least_batches = 0;
  double seconds = 1e9;
};

/// What the probe is asked to do, beside the scenario's faults.
struct Plan {
  Horizon horizon;
  bool pretend = true;  ///< The user's own code is told that CUDA is there.
  bool fork = true;
  std::optional<std::string> learned;  ///< The clean run's folder.
  double scale_factor = 1;
  std::optional<std::int64_t> trace_batch;
  std::uint64_t seed = 0;                        ///< For whatever the program does not seed.
  std::optional<std::filesystem::path> resumes;  ///< The folder of the run whose files it starts from.
};

/// One run of a program, to its end or its horizon. No process of it is left when the constructor returns.
class Execution {
 public:
  /// `clean` is passed on to the study. Throws Interrupted, and std::runtime_error if the harness fails.
  Execution(Launcher& launcher, Scenario scenario, const Plan& plan, const checker::script::Study* clean);

  [[nodiscard]] const std::filesystem::path& folder() const { return folder_.path(); }
  [[nodiscard]] std::filesystem::path history() const { return folder() / "history.jsonl"; }
  /// What the probe left under this name, if it did.
  [[nodiscard]] std::optional<std::string> mark(const std::string& name) const;
  /// The end of what the rank that failed wrote, or else rank 0.
  [[nodiscard]] std::string output() const;

  std::unique_ptr<checker::script::Study> study;
  std::string torch_version;
  std::optional<int> bad_exit;  ///< The wait status of the first process that failed by itself.

 private:
  TemporaryFolder folder_;
  int failed_rank_ = 0;
};

}  // namespace misstep::engine::program

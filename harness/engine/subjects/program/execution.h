#pragma once

#include <filesystem>
#include <memory>
#include <optional>
#include <string>

#include "harness/checker/windows/survey.h"
#include "harness/engine/subjects/program/launcher.h"

namespace misstep::engine::program {

/// Where the probe ends a run. It counts, and reads no clock: once there have been `updates`, the run ends after
/// `batches` or, from `least_batches` on, after so much `work`.
struct Budget {
  std::int64_t batches = 0;
  std::int64_t updates = 0;
  std::int64_t least_batches = 0;
  std::optional<double> work;  ///< Estimated from the tensors' sizes, in seconds of one core.
};

/// What the probe is asked to do, beside the scenario's faults.
struct Plan {
  Budget budget;
  bool pretend = true;  ///< The user's own code is told that CUDA is there.
  bool fork = true;
  std::optional<std::string> learned;  ///< The clean run's folder.
  double scale_factor = 1;
  std::optional<std::int64_t> trace_batch;
  std::uint64_t seed = 0;                        ///< For whatever the program does not seed.
  std::optional<std::filesystem::path> resumes;  ///< The folder of the run whose files it starts from.
};

/// One run of a program, to its end or that of its budget. No process of it is left when the constructor returns.
class Execution {
 public:
  /// Throws Interrupted, and std::runtime_error if the harness fails.
  Execution(Launcher& launcher, Scenario scenario, const Plan& plan);

  [[nodiscard]] const std::filesystem::path& folder() const { return folder_.path(); }
  [[nodiscard]] const history::History& history() const { return *history_; }
  /// It holds the history's file, which may so outlive all else that the run wrote.
  [[nodiscard]] const std::shared_ptr<TemporaryFolder>& history_folder() const { return history_folder_; }
  /// The first that stopped, crashed or ran out of memory.
  [[nodiscard]] const std::optional<int>& failed_rank() const { return failed_rank_; }
  /// What the probe left under this name, if it did.
  [[nodiscard]] std::optional<std::string> mark(const std::string& name) const;
  /// The end of what the rank that failed wrote, or else rank 0.
  [[nodiscard]] std::string output() const;

  checker::RunEnd end;
  checker::Survey survey;
  std::string torch_version;
  std::optional<int> bad_exit;  ///< The wait status of the first process that failed by itself.

 private:
  TemporaryFolder folder_;
  std::shared_ptr<TemporaryFolder> history_folder_ = std::make_shared<TemporaryFolder>();
  std::optional<history::History> history_;
  std::optional<int> failed_rank_;
  int rank_to_quote_ = 0;
};

}  // namespace misstep::engine::program

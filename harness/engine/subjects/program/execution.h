#pragma once

#include <filesystem>
#include <memory>
#include <optional>
#include <string>

#include "harness/checker/windows/survey.h"
#include "harness/engine/subjects/program/launcher.h"

namespace misstep::engine::program {

/// One run of a program, to its end or that of its budget. No process of it is left when the constructor returns.
class Execution {
 public:
  /// Throws Interrupted, and std::runtime_error if the harness fails.
  Execution(Launcher& launcher, Scenario scenario, const Plan& plan);

  [[nodiscard]] const std::filesystem::path& folder() const { return folder_.path(); }
  [[nodiscard]] const history::History& history() const { return *history_; }
  /// It holds the history's file, which may so outlive all else that the run wrote.
  [[nodiscard]] const std::shared_ptr<ScratchFolder>& history_folder() const { return history_folder_; }
  /// The first that stopped, crashed or ran out of memory.
  [[nodiscard]] const std::optional<int>& failed_rank() const { return failed_rank_; }
  /// What the probe left under this name, if it did.
  [[nodiscard]] std::optional<std::string> mark(const std::string& name) const;
  /// The end of what the rank that failed wrote, or else rank 0.
  [[nodiscard]] std::string output() const;

  /// Removes what the program wrote.
  void drop_files() const { remove_tree(folder() / "shadow"); }

  checker::RunEnd end;
  checker::Survey survey;
  std::string torch_version;
  double seconds = 0;
  std::optional<int> bad_exit;  ///< The wait status of the first process that failed by itself.

 private:
  /// Throws std::runtime_error if it was the machine that ended the run, and not the program.
  void require_own_end(std::int64_t earlier_kills) const;

  ScratchFolder folder_;
  std::shared_ptr<ScratchFolder> history_folder_ = std::make_shared<ScratchFolder>();
  std::optional<history::History> history_;
  std::optional<int> failed_rank_;
  int rank_to_quote_ = 0;
};

}  // namespace misstep::engine::program

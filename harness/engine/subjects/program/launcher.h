#pragma once

#include <filesystem>
#include <memory>
#include <mutex>
#include <vector>

#include "harness/engine/process.h"
#include "harness/engine/scratch.h"
#include "harness/engine/subjects/program/command.h"
#include "harness/engine/subjects/program/plan.h"

namespace misstep::engine::program {

/// Starts a program's ranks as torchrun would, from any thread: forked from servers that have done its imports, or else
/// fresh.
class Launcher {
 public:
  explicit Launcher(const Scenario& scenario);

  [[nodiscard]] const Command& command() const { return command_; }
  /// `folder` is the run's own, with the plan in it.
  std::vector<std::unique_ptr<Process>> start(const std::filesystem::path& folder, const Plan& plan);
  /// From the next start on. No run may be under way.
  void hide_gpus();
  [[nodiscard]] bool hides_gpus() const { return program_.hides_gpu; }

  static std::filesystem::path output_of(const std::filesystem::path& folder, int rank);

 private:
  [[nodiscard]] Variables variables_of(int rank, const std::filesystem::path& folder,
                                       const std::filesystem::path& shadow) const;
  void start_servers();
  [[nodiscard]] std::filesystem::path server_socket(int rank) const;

  Command command_;
  Program program_;
  int ranks_;
  ScratchFolder folder_;
  std::mutex starting_servers_;
  std::vector<std::unique_ptr<Process>> servers_;
};

}  // namespace misstep::engine::program

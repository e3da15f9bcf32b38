#pragma once

#include <filesystem>
#include <memory>
#include <mutex>
#include <vector>

#include "harness/engine/process.h"
#include "harness/engine/subjects/program/command.h"
#include "harness/scenario/scenario.h"
#include "harness/support/temporary_folder.h"

namespace misstep::engine::program {

/// How one run's processes differ from another's.
struct Start {
  std::filesystem::path folder;   ///< With the plan in it.
  std::filesystem::path shadow;   ///< A resumed run has its first life's.
  std::filesystem::path journal;  ///< The imports of the clean run, if there has been one.
  std::vector<std::string> arguments;
  std::uint64_t seed = 0;
  bool fork = true;
};

/// Starts a program's ranks as torchrun would, from any thread: forked from servers that have done its imports, or else
/// fresh.
class Launcher {
 public:
  explicit Launcher(const Scenario& scenario);

  [[nodiscard]] const Command& command() const { return command_; }
  std::vector<std::unique_ptr<Process>> start(const Start& start);

  static std::filesystem::path output_of(const std::filesystem::path& folder, int rank);

 private:
  [[nodiscard]] Variables variables_of(int rank, const std::filesystem::path& folder,
                                       const std::filesystem::path& shadow) const;
  void start_servers();
  [[nodiscard]] std::filesystem::path server_socket(int rank) const;

  Command command_;
  Program program_;
  int ranks_;
  TemporaryFolder folder_;
  std::once_flag servers_started_;
  std::vector<std::unique_ptr<Process>> servers_;
};

}  // namespace misstep::engine::program

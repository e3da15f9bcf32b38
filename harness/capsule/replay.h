#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include "harness/capsule/diagnosis.h"
#include "harness/capsule/running.h"
#include "harness/engine/scratch.h"

namespace misstep::capsule {

/// Runs a capsule's batch again in the program that saved it.
class Replay {
 public:
  /// `command` is that program. If it is empty, a script is started as this user started it under `misstep watch`.
  Replay(const std::filesystem::path& path, Capsule capsule, std::vector<std::string> command);

  /// Throws InputError if the given command cannot be started, and engine::Interrupted.
  Diagnosis run(double timeout_seconds);

  /// After `run` has reproduced the value: stops at its operation in pdb or gdb.
  void debug();

 private:
  /// Why there is no command to run, if so.
  std::optional<std::string> find_command();
  [[nodiscard]] Invocation shadowed(const std::string& shadow) const;
  [[nodiscard]] std::filesystem::path answer() const { return scratch_.path() / "own/answer.json"; }

  std::filesystem::path path_;
  Capsule capsule_;
  Invocation command_;
  engine::ScratchFolder scratch_;
};

/// The words that run a program under gdb.
std::vector<std::string> under_gdb(const std::vector<std::string>& words);

}  // namespace misstep::capsule

#pragma once

#include <optional>
#include <string>

#include "harness/engine/subjects/program/execution.h"

namespace misstep::engine::program {

/// Why a program cannot be tested.
struct Failure {
  Status status = Status::error;
  std::string problem;
  std::string output;
  std::optional<std::string> missing;  ///< A module, or the command itself, that is not installed.
};

/// From its clean run. A NaN or a hang that the program makes by itself is no failure, but a finding.
std::optional<Failure> failure_of(const Execution& clean, const Command& command);

}  // namespace misstep::engine::program

#pragma once

#include <functional>

#include "harness/cli/arguments.h"

namespace misstep::cli {

enum ExitCode : int { kPassed = 0, kFailed = 1, kBadInput = 2, kInconclusive = 3 };

/// Runs a command once its arguments are parsed, and returns the exit code.
using Action = std::function<int()>;

// Each is in a file of its own, and declares its arguments.
Action run_command(Arguments& arguments);
Action test_command(Arguments& arguments);
Action explore_command(Arguments& arguments);
Action watch_command(Arguments& arguments);
Action protect_command(Arguments& arguments);
Action replay_command(Arguments& arguments);
Action compare_command(Arguments& arguments);
Action check_command(Arguments& arguments);
Action list_command(Arguments& arguments);
Action explain_command(Arguments& arguments);

}  // namespace misstep::cli

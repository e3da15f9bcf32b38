#pragma once

#include <string>
#include <vector>

#include "harness/checker/policy/clean_run.h"

namespace misstep::checker {

/// A few lines for the user on what a program was measured to do, each a label, a colon and a text.
std::vector<std::string> describe_clean_run(const CleanRun& clean);

/// What lies beyond the part of the program that the clean run reached.
std::vector<std::string> out_of_reach(const CleanRun& clean);

}  // namespace misstep::checker

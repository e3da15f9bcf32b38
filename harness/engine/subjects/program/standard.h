#pragma once

// The standard set of faults for a program, and the short names by which one of its cases is repeated.

#include <string>
#include <vector>

#include "harness/checker/script/loop.h"
#include "harness/scenario/scenario.h"

namespace misstep::engine::program {

inline constexpr const char* kCleanCase = "clean";

/// The clean case first. It has only faults that a sound loop can survive without help from outside.
std::vector<std::string> standard_cases(const checker::script::Loop& loop, bool can_resume);

/// A name is faults with `+` between them, each KIND[:OPTION]@BATCH[-[LAST]][/rankN]. Throws InputError at `place`.
std::vector<Fault> faults_of_case(const std::string& name, const std::string& place);

/// Settles a standard case, of which no outcome is expected, only that it has no error.
void settle_case(const Scenario& scenario, Result& result);

}  // namespace misstep::engine::program

#pragma once

// The standard set of faults for a program, and the short names by which one of its cases is repeated.

#include <string>
#include <string_view>
#include <vector>

#include "harness/checker/policy/clean_run.h"
#include "harness/scenario/scenario.h"

namespace misstep::engine::program {

inline constexpr const char* kCleanCase = "clean";
/// Ends the name of a case that runs with shortened epochs.
inline constexpr std::string_view kShortened = "/short";

/// The clean case first. It has only faults that a sound loop can survive without help from outside.
std::vector<std::string> standard_cases(const checker::CleanRun& loop, bool can_resume);

/// Those that need an epoch's end, from the clean run with shortened epochs.
std::vector<std::string> shortened_cases(const checker::CleanRun& loop, bool can_resume);

/// A name is faults with `+` between them, each KIND[:OPTION]@BATCH[-[LAST]][/rankN]. Throws InputError at `place`.
std::vector<Fault> faults_of_case(std::string name, const std::string& place);

/// A case whose name ends so resumes on the scenario's `against_ranks`.
inline constexpr std::string_view kResharded = "/resharded";

/// That case, if the loop has a save to resume from.
std::vector<std::string> resharded_cases(const checker::CleanRun& loop);

}  // namespace misstep::engine::program

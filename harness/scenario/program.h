#pragma once

// What is particular to scenarios whose subject is a user's program.

#include <array>

#include "harness/scenario/document.h"
#include "harness/scenario/scenario.h"

namespace misstep {

inline constexpr std::array kProgramKeys{"command", "directory", "resume", "batches", "redirect", "fork",
                                         "needs",   "loss",      "local",  "shorten", "protect",  "against_ranks"};

/// Notes which trainer keys `document` declares, hides the secrets in its command, and makes its directory absolute.
void resolve_program(Scenario& scenario, const Node& document);

/// Throws InputError at keys that need a `command` and have none, or that cannot go with one.
void check_program(const Scenario& scenario, const Node& document);

}  // namespace misstep

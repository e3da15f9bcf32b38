#pragma once

#include <map>
#include <span>
#include <string>

#include "harness/engine/subjects/program/subject.h"

namespace misstep::engine::program {

/// By dotted path under `trainer`, a value as JSON for each undeclared key on which a program's cases agree. Every case
/// is judged again with those declared, so a scenario that has them finds no error that the cases did not.
std::map<std::string, std::string> agree_on_policy(std::span<const Judged> cases, const checker::CleanRun& clean);

}  // namespace misstep::engine::program

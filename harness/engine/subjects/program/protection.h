#pragma once

// Finds out what `misstep protect` would do to each finding, by running its cases again under it.

#include <vector>

#include "harness/engine/subjects/program/test_plan.h"

namespace misstep::engine::program {

struct CaseResult {
  const Scenario* scenario;
  Result* result;
};

/// Sets `protect` in the findings of `cases`, unless no run could tell. An interrupt leaves them all unset.
void try_protection(const TestPlan& plan, const std::vector<CaseResult>& cases, int jobs);

}  // namespace misstep::engine::program

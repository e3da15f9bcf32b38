#pragma once

#include "harness/checker/result.h"
#include "harness/checker/script/course.h"

namespace misstep::checker::script {

/// Other runs of the same program. Any may be null.
struct References {
  const Study* clean = nullptr;
  const Study* rerun = nullptr;     ///< Clean too, with other seeds wherever the program sets none.
  const Study* rescaled = nullptr;  ///< Clean too, at a quarter of the loss scale.
  const Study* resumed = nullptr;   ///< After the run's `restart`.
  const Study* unbroken = nullptr;  ///< With those of the run's faults that came before its checkpoint.
};

/// Judges a run of a user's program.
Result judge(const Scenario& scenario, const Study& run, const References& references = {});

/// Sets the status anew, from the properties, the findings and what `scenario` expects.
void settle(Scenario scenario, Result& result);

}  // namespace misstep::checker::script

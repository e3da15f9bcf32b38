#pragma once

#include <memory>
#include <string>
#include <vector>

#include "harness/engine/subjects/program/subject.h"

namespace misstep::engine::program {

/// What `misstep test` has learned of a program, as it is and with shortened epochs, and the cases that follow.
struct TestPlan {
  std::shared_ptr<Subject> subject;
  std::shared_ptr<Subject> shortened;     ///< Null if no case needs it.
  std::optional<checker::CleanRun> loop;  ///< Unset if the program cannot be tested.
  std::vector<std::string> cases;

  /// With no cases `named`, it takes the standard ones. Throws Interrupted.
  void learn(const Scenario& base, const std::vector<std::string>& named, bool can_resume);
};

/// Keeps of a case with shortened epochs what it adds to `whole`, the findings of those without. If the case was not
/// `asked_for` and has no verdict, it is skipped: shortening must not take the verdict from a program that has one.
void set_beside_unshortened(Result& result, const std::vector<Finding>& whole, bool asked_for);

}  // namespace misstep::engine::program

#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "harness/checker/result.h"
#include "harness/checker/run_end.h"
#include "harness/checker/window.h"

namespace misstep::checker {

/// How a restarted run compares with the unbroken one.
struct Resumption {
  struct Flaw {
    std::string_view cause;
    Location where;
    std::string message;
  };

  bool compared = false;
  /// The runs differ after a restart. That is a flaw unless an earlier violation explains it.
  bool parted = false;
  bool nondeterministic = false;  ///< They differed even before the restart.
  std::vector<Flaw> flaws;
  std::string doubt;  ///< Why there was a restart and no comparison.
};

/// Also records the restarts, and their faults as fired, in `result`.
Resumption follow_restarts(const Scenario& scenario, const history::History& history, const RunEnd& end,
                           Result& result);

/// Throws InputError if a restart fired in `window`, and the history has no launch after it.
void require_resumed(const history::History& history, const Window& window, const Result& result);

}  // namespace misstep::checker

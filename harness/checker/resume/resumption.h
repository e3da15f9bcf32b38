#pragma once

#include <optional>
#include <string>
#include <vector>

#include "harness/checker/findings.h"
#include "harness/checker/policy/clean_run.h"

namespace misstep::checker {

/// How a restarted run compares with the unbroken one.
struct Resumption {
  struct Flaw {
    Cause cause;
    Location where;
    std::string message;
    std::string source;
  };

  std::int64_t windows_compared = 0;
  /// The runs differ after a restart. That is a flaw unless an earlier violation explains it.
  bool parted = false;
  bool nondeterministic = false;  ///< They differed even before the restart.
  std::vector<Flaw> flaws;
  std::string doubt;  ///< Why there was a restart and no comparison.
  std::string not_tested;
};

/// For a loop that says where it resumes, and whose launches so make one run. Also records the restarts, and their
/// faults as fired, in `result`.
Resumption follow_restarts(const Scenario& scenario, const history::History& history, const RunEnd& end,
                           Result& result);

/// Throws InputError if a restart fired in `window`, and the history has no launch after it.
void require_resumed(const history::History& history, const Window& window, const Result& result);

/// For a program, whose second start is a run of its own. Also records the restart and how that run ended in `result`.
Resumption compare_resumed_run(const Scenario& scenario, const history::History& history, const Survey& survey,
                               const CleanRun& clean, Result& result);

/// The last batch of a killed run whose work is in the state that another run starts from, or -1 if that is its own
/// start. Nothing if it never had those weights.
std::optional<std::int64_t> last_batch_kept(const history::History& killed, const history::History& resumed,
                                            const CleanRun& clean);

}  // namespace misstep::checker

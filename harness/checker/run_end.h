#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "harness/history/history.h"
#include "harness/history/stance.h"

namespace misstep::checker {

/// How a run ended. The first cause sets the outcome, and a rank's history ends at its stance.
struct RunEnd {
  std::int64_t matched_collectives = 0;
  std::vector<std::int64_t> passed;  ///< By rank: how many of its announcements it got past.
  std::vector<history::Stance> stances;
  std::optional<Outcome> outcome;  ///< Unset if the harness itself failed in a rank.
  std::string reason;
  int rank = 0;                ///< The one that set the outcome.
  bool cut = false;            ///< The probe ended the run, as it had its evidence.
  bool stopped_alone = false;  ///< A rank of a program stopped while the others waited for it.
  /// The window that the last launch began with. Unset if it never got as far as its start.
  std::optional<std::int64_t> first_window;
  std::vector<RunEnd> killed;  ///< The launches before the last, each of which a restart ended.
};

/// Throws InputError if the history has other ranks than `ranks`, or is cut off.
RunEnd find_run_end(const history::History& history, int ranks);

/// Such as "rank 0 waits in all_reduce (vote on window 2, 18 x float64); rank 1 has stopped".
std::string describe(const std::vector<history::Stance>& stances);

}  // namespace misstep::checker

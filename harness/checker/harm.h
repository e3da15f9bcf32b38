#pragma once

// How bad a finding is beside another of its severity.

#include <string_view>

namespace misstep::checker {

enum class Stake {
  run,     ///< It is poisoned, hangs or dies.
  model,   ///< It ends well, with other weights or statistics than were meant.
  effort,  ///< Time, a step of the schedule, or a repeat of the run.
};

struct Harm {
  int place = 0;  ///< The worst is first.
  Stake stake = Stake::effort;
  bool hides = false;  ///< As an error it ends the run or its evidence, so what would have followed is not seen.
};

/// A property that this release does not know is the mildest.
Harm harm_of(std::string_view property, std::string_view cause);

}  // namespace misstep::checker

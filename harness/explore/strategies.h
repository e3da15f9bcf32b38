#pragma once

// Random faults seldom meet an edge, so each case has a strategy that goes for one, and the strategies take turns.

#include <span>
#include <string_view>

#include "harness/explore/run_layout.h"
#include "harness/explore/setup.h"

namespace misstep::explore {

class Planner;

struct Strategy {
  std::string_view name;
  Needs needs;
  /// False if the run has no such edge.
  bool (*plan)(Planner&);
};

/// From the simple to the compound. The first plans no fault.
std::span<const Strategy> strategies();

/// Adds the strategy's faults to `point`, or returns false. `turn` counts the strategy's cases, so that successive ones
/// go through its variants. Call it inside rc::gen::exec.
bool plan_faults(const Strategy& strategy, const RunLayout& layout, std::size_t turn, Case& point);

}  // namespace misstep::explore

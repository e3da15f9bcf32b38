#pragma once

// Random faults seldom meet an edge, so each case aims at one, and the aims take turns.

#include <span>
#include <string_view>

#include "harness/explore/setup.h"
#include "harness/explore/terrain.h"

namespace misstep::explore {

class Planner;

struct Aim {
  std::string_view name;
  Needs needs;
  /// False if the run has no such edge.
  bool (*plan)(Planner&);
};

/// From the simple to the compound. The first plans no fault.
std::span<const Aim> aims();

/// Adds the aim's faults to `point`, or returns false. `turn` counts the aim's cases, so that successive ones go
/// through its variants. Call it inside rc::gen::exec.
bool plan_faults(const Aim& aim, const Terrain& terrain, std::size_t turn, Case& point);

}  // namespace misstep::explore

#pragma once

// The half of a case that is not faults: values for the scenario's keys.

#include <vector>

#include "harness/explore/space.h"

namespace misstep::explore {

/// What a run must be like for some faults to mean anything. A key that is not open stays as it is.
struct Needs {
  enum class Scale { any, none, some, growing, near_floor, near_ceiling };
  Scale scale = Scale::any;
  bool several_ranks = false;
  bool batch_norm = false;
  bool streak = false;  ///< Room for bursts longer than the patience.
  bool spike = false;
  bool early_stop = false;
};

/// Call it inside rc::gen::exec.
std::vector<Setting> draw_settings(const Space& space, const Needs& needs, Reach reach);

}  // namespace misstep::explore

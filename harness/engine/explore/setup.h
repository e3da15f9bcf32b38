#pragma once

// The half of a case that is not faults: values for the keys that the scenario leaves open.

#include <string>
#include <vector>

#include "harness/engine/explore/space.h"

namespace misstep::explore {

/// What a run must be like for some faults to mean anything. A key that the scenario writes is kept regardless.
struct Needs {
  enum class Scale { any, none, some, growing, near_floor, near_ceiling };
  Scale scale = Scale::any;
  bool several_ranks = false;
  bool batch_norm = false;
  bool streak = false;  ///< Room for bursts longer than the patience.
};

/// Call it inside rc::gen::exec. With `keep_shape`, the model, the batches and the ranks stay as they are.
std::vector<Setting> draw_settings(const Space& space, const Needs& needs, bool keep_shape);

/// Every key that `draw_settings` may set.
std::vector<std::string> variable_keys();

}  // namespace misstep::explore

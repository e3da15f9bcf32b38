#pragma once

#include <cstdint>

#include "harness/history/whole_run_events.h"

namespace misstep::probe {

/// While it lives, notes the mode of each dropout and BatchNorm operation on this thread, from its arguments. That
/// slows every operation. A thread may have one at a time.
class LayerModes {
 public:
  LayerModes();
  ~LayerModes();
  LayerModes(const LayerModes&) = delete;
  LayerModes& operator=(const LayerModes&) = delete;

  history::Layers dropout = history::Layers::absent;
  history::Layers batch_norm = history::Layers::absent;

 private:
  std::uint64_t callback_;
};

}  // namespace misstep::probe

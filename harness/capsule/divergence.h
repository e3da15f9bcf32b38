#pragma once

#include <cstdint>
#include <optional>
#include <string_view>

#include "harness/capsule/capsule.h"

namespace misstep::capsule {

/// Growth over many updates, at whose end any operation might have been the first to overflow.
struct Divergence {
  std::string_view what;  ///< "loss" or "gradient norm".
  double from = 0;
  double to = 0;
  std::int64_t steps = 0;
};

std::optional<Divergence> find_divergence(const Capsule& capsule);

}  // namespace misstep::capsule

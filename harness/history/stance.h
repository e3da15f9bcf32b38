#pragma once

#include <algorithm>
#include <span>
#include <variant>

#include "harness/history/events.h"

namespace misstep::history {

/// Where a rank stands once it has left the last collective that its peers shared: at its next one, or at its end.
using Stance = std::variant<Collective, End>;

/// Whether all wait in the same collective.
inline bool all_match(std::span<const Stance> stances) {
  return std::ranges::all_of(stances, [&](const Stance& stance) {
    return std::holds_alternative<Collective>(stance) &&
           std::get<Collective>(stance) == std::get<Collective>(stances[0]);
  });
}

}  // namespace misstep::history

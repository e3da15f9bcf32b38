#pragma once

#include <cstdint>
#include <span>
#include <string_view>

#include "trainer/policy.h"

namespace misstep {

struct Preset {
  std::string_view name;
  std::string_view about;
  /// Turns `safe` into the preset. Some values depend on the precision, the accumulation and the ranks.
  void (*adjust)(Policy&);
};

std::span<const Preset> presets();

/// Throws std::invalid_argument for an unknown name.
Policy preset(std::string_view name, Precision precision = Precision::fp32, std::int64_t accumulation = 1,
              int ranks = 1);

}  // namespace misstep

#pragma once

#include <array>
#include <cstdint>
#include <map>
#include <string>

#include "harness/explore/run_layout.h"

namespace misstep::explore {

/// How many cases exercised each thing. A fault and its edges count only where it fired.
struct Coverage {
  std::array<std::int64_t, kNames<FaultKind>.size()> faults{};
  std::array<std::int64_t, kNames<Edge>.size()> edges{};
  std::map<std::string, std::int64_t> properties;
  /// For each key that was varied, the cases with each of its values, which are JSON.
  std::map<std::string, std::map<std::string, std::int64_t>> settings;

  void add(const Case& point, const RunLayout& layout, const Result& result);
};

}  // namespace misstep::explore

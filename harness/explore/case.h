#pragma once

#include <string>
#include <vector>

#include "harness/scenario/fault.h"

namespace misstep::explore {

/// The edges that the search leans toward.
enum class Edge {
  window_first,
  window_inside,
  window_last,
  tail,
  later_epoch,
  growth_step,
  scale_floor,
  scale_ceiling,
  under_patience,
  at_patience,
  over_patience,
  endless,
  one_rank,
  two_at_once,
};

/// A value for one of the scenario's keys.
struct Setting {
  std::string path;
  std::string json;
};

/// One point of the search: the scenario, with these laid over it.
struct Case {
  std::vector<Setting> settings;
  std::vector<Fault> faults;
  bool rerun = false;
  /// What it was made to test, and the edges that its faults' batches and ranks alone do not show.
  std::string strategy;
  std::vector<Edge> edges;
};

}  // namespace misstep::explore

template <>
inline constexpr auto misstep::kNames<misstep::explore::Edge> = std::to_array<std::string_view>(
    {"window_first", "window_inside", "window_last", "tail", "later_epoch", "growth_step", "scale_floor",
     "scale_ceiling", "under_patience", "at_patience", "over_patience", "endless", "one_rank", "two_at_once"});

#pragma once

#include <cstddef>
#include <optional>
#include <vector>

#include "harness/explore/space.h"
#include "harness/explore/terrain.h"

namespace misstep::explore {

struct Aim;

/// Numbers the cases of a space. A case depends on its number and the scenario's seed, and never on a planted defect or
/// on how another case went. RapidCheck keeps global state, so only one thread may use generators at a time.
class Generator {
 public:
  /// `measured` is a program's terrain, which is the same for all its cases.
  Generator(const Space& space, std::optional<Terrain> measured);

  /// Case 0: the scenario without its faults, run twice.
  static Case clean_case();

  /// Case 1 is the scenario with its own faults, if it has any.
  [[nodiscard]] Case at(std::size_t number) const;
  /// One of a series of cases that vary only keys. Nothing if no key is open.
  [[nodiscard]] std::optional<Case> without_faults(std::size_t number) const;

  /// Nothing if the case's settings do not fit together.
  [[nodiscard]] std::optional<Terrain> terrain_of(const Case& point) const;

 private:
  [[nodiscard]] std::optional<Case> draw(const Aim& aim, std::size_t turn, Reach reach) const;

  const Space& space_;
  std::optional<Terrain> measured_;
  std::vector<const Aim*> aims_;  ///< Those that the space has room for.
};

}  // namespace misstep::explore

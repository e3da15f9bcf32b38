#pragma once

#include <cstddef>
#include <optional>
#include <vector>

#include "harness/explore/run_layout.h"
#include "harness/explore/space.h"

namespace misstep::explore {

struct Strategy;

/// Numbers the cases of a space. A case depends on its number and the scenario's seed, and never on a planted defect or
/// on how another case went. RapidCheck keeps global state, so only one thread may use generators at a time.
class Generator {
 public:
  /// `measured` is a program's layout, which is the same for all its cases.
  Generator(const Space& space, std::optional<RunLayout> measured);

  /// Case 0: the scenario without its faults, run twice.
  static Case clean_case();

  /// Case 1 is the scenario with its own faults, if it has any.
  [[nodiscard]] Case at(std::size_t number) const;
  /// One of a series of cases that vary only keys. Nothing if no key is open.
  [[nodiscard]] std::optional<Case> without_faults(std::size_t number) const;

  /// Nothing if the case's settings do not fit together.
  [[nodiscard]] std::optional<RunLayout> layout_of(const Case& point) const;

 private:
  [[nodiscard]] std::optional<Case> draw(const Strategy& strategy, std::size_t turn, Reach reach) const;

  const Space& space_;
  std::optional<RunLayout> measured_;
  std::vector<const Strategy*> strategies_;  ///< Those that the space has room for.
};

}  // namespace misstep::explore

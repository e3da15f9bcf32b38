#pragma once

#include <optional>
#include <string>

#include "harness/checker/property.h"

namespace misstep::checker {

/// What a program did about its faults, in a few words.
class Reaction {
 public:
  Reaction(const Survey& survey, const RunEnd& end) : survey_(survey), end_(end) {}

  /// Takes each optimizer's windows in order, the first optimizer's first.
  void see(const Evidence& evidence, bool is_main);
  /// Empty without a fault. It tells of any harm that the result has found.
  [[nodiscard]] std::string describe(const Result& result) const;

 private:
  [[nodiscard]] std::string describe_stop() const;

  const Survey& survey_;
  const RunEnd& end_;
  std::vector<std::int64_t> bad_losses_;  ///< By rank.
  std::string of_window_;                 ///< The one that the first fault struck.
  bool was_applied_ = false;
  std::optional<OnSkipPolicy::Schedule> schedule_;
};

}  // namespace misstep::checker

#pragma once

#include <optional>
#include <set>
#include <string>
#include <utility>

#include "harness/checker/windows/survey.h"

namespace misstep::checker {

/// What became of the batches that were left at an epoch's end.
struct TailSeen {
  Tail kind = Tail::step;
  std::int64_t batches = 0;
};

/// Takes one rank's windows in order, and says of each quiet one whether it is a tail.
class TailFinder {
 public:
  /// `others_sites`: the losses that only other optimizers follow.
  TailFinder(const Survey& survey, std::int64_t usual_size, bool cut, std::set<std::string> others_sites)
      : survey_(survey), usual_(usual_size), cut_(cut), others_sites_(std::move(others_sites)) {}

  std::optional<TailSeen> find(const Window& window, const RankWindow& rank);

 private:
  [[nodiscard]] std::optional<TailSeen> classify(const Window& window, const RankWindow& rank) const;

  const Survey& survey_;
  std::int64_t usual_;
  bool cut_;
  std::set<std::string> others_sites_;
  bool has_seen_one_ = false;
};

}  // namespace misstep::checker

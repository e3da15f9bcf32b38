#pragma once

// Matches each collective within its own group, and each send with its receive.

#include <cstdint>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <tuple>
#include <vector>

#include "harness/history/stance.h"

namespace misstep::history {

/// Each rank's stance. It is unset for one that is still working toward its next.
using Stances = std::span<const std::optional<Stance>>;

class Matcher {
 public:
  /// Some ranks that get past their stances now. None, if no rank can until another has got further by itself.
  std::vector<int> advance(Stances stances);

  /// The collectives, and the waits for a message, that have been passed.
  [[nodiscard]] std::int64_t matched() const { return matched_; }

 private:
  /// The rank, its peer, the operation, and the group and tag.
  using Line = std::tuple<std::int64_t, std::int64_t, std::string, std::string>;

  std::map<Line, std::int64_t> started_;
  std::int64_t matched_ = 0;
};

/// For stances that no rank gets past: whether every wait goes back to a rank that has ended. Otherwise some ranks
/// would wait for each other even if none had.
bool wait_only_for_ended(std::span<const Stance> stances);

/// Such as "allreduce", "allreduce of ranks 2, 3" or "send to rank 1".
std::string name_of_wait(const Collective& collective);

}  // namespace misstep::history

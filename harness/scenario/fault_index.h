#pragma once

#include <cstdint>
#include <span>
#include <unordered_map>
#include <vector>

#include "harness/scenario/fault.h"

namespace misstep {

/// Finds a batch's faults without a look at all the others.
class FaultIndex {
 public:
  explicit FaultIndex(std::span<const Fault> faults);

  /// The places, in ascending order, of the faults that name this batch, on whichever rank.
  [[nodiscard]] std::vector<std::int64_t> at(std::int64_t batch) const;

 private:
  struct Range {
    std::int64_t index = 0;
    Selection batches;
  };

  std::unordered_map<std::int64_t, std::vector<std::int64_t>> by_batch_;
  std::vector<Range> long_ranges_;
};

}  // namespace misstep

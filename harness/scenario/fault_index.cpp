#include "harness/scenario/fault_index.h"

#include <algorithm>

namespace misstep {

FaultIndex::FaultIndex(std::span<const Fault> faults) {
  constexpr std::int64_t kLongRange = 64;
  for (std::int64_t index = 0; index < std::ssize(faults); ++index) {
    const auto add = [&](std::int64_t batch) {
      std::vector<std::int64_t>& found = by_batch_[batch];
      if (found.empty() || found.back() != index) found.push_back(index);
    };
    const Selection& batches = faults[index].batch;
    if (!batches.listed.empty()) {
      std::ranges::for_each(batches.listed, add);
    } else if (batches.to && *batches.to - batches.from < kLongRange) {
      for (std::int64_t offset = 0; offset <= *batches.to - batches.from; ++offset) add(batches.from + offset);
    } else {
      long_ranges_.push_back({index, {.listed = {}, .from = batches.from, .to = batches.to}});
    }
  }
}

std::vector<std::int64_t> FaultIndex::at(std::int64_t batch) const {
  std::vector<std::int64_t> found;
  if (const auto listed = by_batch_.find(batch); listed != by_batch_.end()) found = listed->second;
  for (const Range& range : long_ranges_) {
    if (range.batches.contains(batch)) found.push_back(range.index);
  }
  std::ranges::sort(found);
  return found;
}

}  // namespace misstep

#include "harness/compare/alignment.h"

#include <algorithm>

namespace misstep::compare {
namespace {

/// Lists are aligned in stretches of so many items, which keeps the table to 16 MiB.
constexpr std::size_t kStretch = 2048;

}  // namespace

std::vector<std::pair<std::size_t, std::size_t>> align(std::size_t left, std::size_t right,
                                                       const std::function<int(std::size_t, std::size_t)>& likeness) {
  std::vector<std::pair<std::size_t, std::size_t>> pairs;
  for (std::size_t top = 0, side = 0; top < left && side < right;) {
    const std::size_t rows = std::min(kStretch, left - top);
    const std::size_t columns = std::min(kStretch, right - side);
    std::vector<std::vector<int>> best(rows + 1, std::vector<int>(columns + 1));
    for (std::size_t i = rows; i-- > 0;) {
      for (std::size_t j = columns; j-- > 0;)
        best[i][j] = std::max({best[i + 1][j], best[i][j + 1], best[i + 1][j + 1] + likeness(top + i, side + j)});
    }
    // What lies near the end of a stretch may belong with something after it.
    const auto reach = [](std::size_t taken, std::size_t all) { return taken < all ? taken / 2 : taken; };
    std::size_t i = 0;
    std::size_t j = 0;
    while (i < reach(rows, left - top) && j < reach(columns, right - side)) {
      const int own = likeness(top + i, side + j);
      if (own > 0 && best[i][j] == best[i + 1][j + 1] + own) {
        pairs.emplace_back(top + i++, side + j++);
      } else {
        ++(best[i][j] == best[i + 1][j] ? i : j);
      }
    }
    top += i;
    side += j;
  }
  return pairs;
}

}  // namespace misstep::compare

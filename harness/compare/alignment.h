#pragma once

#include <cstddef>
#include <functional>
#include <utility>
#include <vector>

namespace misstep::compare {

/// Pairs the items of two lists, in order and as a diff does, so that the pairs' `likeness` adds up to the most.
/// Items whose likeness is 0 are never paired. It may lose its way where one list has a thousand more in a row.
std::vector<std::pair<std::size_t, std::size_t>> align(std::size_t left, std::size_t right,
                                                       const std::function<int(std::size_t, std::size_t)>& likeness);

}  // namespace misstep::compare

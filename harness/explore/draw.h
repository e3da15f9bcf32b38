#pragma once

// Random choices, for use inside rc::gen::exec.

#include <rapidcheck.h>

#include <cstdint>
#include <initializer_list>
#include <iterator>

namespace misstep::explore {

/// Inclusive.
inline std::int64_t between(std::int64_t low, std::int64_t high) {
  return *rc::gen::inRange<std::int64_t>(low, high + 1);
}

inline bool percent(int chance) { return between(1, 100) <= chance; }

/// Where neither choice is worth more than the other.
inline bool coin_flip() { return percent(50); }

template <typename Range>
auto element_of(const Range& values) {
  return *std::next(std::begin(values), between(0, std::ssize(values) - 1));
}

/// A value that is written twice is twice as likely.
template <typename Value>
Value one_of(std::initializer_list<Value> values) {
  return element_of(values);
}

}  // namespace misstep::explore

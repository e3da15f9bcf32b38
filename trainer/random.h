#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <numbers>
#include <string_view>

namespace misstep {

/// Each use of randomness has a stream of its own, so that drawing more from one changes no other.
enum class Stream : std::uint64_t { initialisation = 1, data, order, dropout };

/// The finaliser of SplitMix64, with its published constants.
constexpr std::uint64_t mix(std::uint64_t value) {
  value = (value ^ (value >> 30)) * 0xbf58476d1ce4e5b9;
  value = (value ^ (value >> 27)) * 0x94d049bb133111eb;
  return value ^ (value >> 31);
}

/// Tells changed bytes from unchanged ones. It is stored in files, so it must never change, and it is not
/// cryptographic.
inline std::uint64_t hash_bytes(std::string_view bytes, std::uint64_t seed = 0) {
  std::uint64_t hash = mix(seed + bytes.size() + 1);
  for (std::size_t at = 0; at < bytes.size(); at += sizeof hash) {
    std::uint64_t word = 0;
    std::memcpy(&word, bytes.data() + at, std::min(sizeof word, bytes.size() - at));
    hash = mix(hash + word);
  }
  return hash;
}

/// SplitMix64. The standard library's distributions differ between implementations, and these do not.
class Random {
 public:
  Random(std::uint64_t seed, Stream stream, std::uint64_t major = 0, std::uint64_t minor = 0)
      : state_(mix(mix(mix(mix(seed + kStep) + static_cast<std::uint64_t>(stream)) + major) + minor)) {}

  std::uint64_t next() { return mix(state_ += kStep); }
  std::int64_t below(std::int64_t bound) {
    return static_cast<std::int64_t>(next() % static_cast<std::uint64_t>(bound));
  }
  /// In (0, 1], from the 53 bits that a double holds.
  double uniform() { return static_cast<double>((next() >> 11) + 1) * 0x1p-53; }
  double normal() {
    const double radius = std::sqrt(-2 * std::log(uniform()));
    return radius * std::cos(2 * std::numbers::pi * uniform());
  }

 private:
  static constexpr std::uint64_t kStep = 0x9e3779b97f4a7c15;
  std::uint64_t state_;
};

}  // namespace misstep

#pragma once

// A reader may accept its input or throw InputError. Any other exception, a crash, a hang or a failed `demand` is a
// bug.

#include <cstddef>
#include <cstdint>
#include <stdexcept>
#include <string>

namespace misstep::fuzzing {

inline std::string text_of(const std::uint8_t* data, std::size_t size) { return {data, data + size}; }

inline void demand(bool holds, const char* what) {
  if (!holds) throw std::logic_error(what);
}

}  // namespace misstep::fuzzing

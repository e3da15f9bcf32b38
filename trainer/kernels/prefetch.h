#pragma once

#include <cstddef>
#include <cstdint>

#include "trainer/kernels/host_device.h"

namespace misstep::kernels {

/// The floats in a cache line.
inline constexpr std::size_t kLineSize = 16;

/// Asks for the `kCount` floats that lie `distance` floats past `here`, which may be beyond the end of the buffer.
template <std::size_t kCount>
MISSTEP_INLINE void prefetch(const float* here, std::size_t distance) {
  for (std::size_t line = 0; line < kCount; line += kLineSize) {
    // A prefetch never faults, but a pointer past the end of its array would be undefined.
    const std::uintptr_t address = reinterpret_cast<std::uintptr_t>(here) + (distance + line) * sizeof(float);
    __builtin_prefetch(reinterpret_cast<const void*>(address));  // NOLINT(performance-no-int-to-ptr)
  }
}

}  // namespace misstep::kernels

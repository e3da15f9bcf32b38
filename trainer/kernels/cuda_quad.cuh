#pragma once

// Four consecutive floats: what one GPU thread moves in its widest load.

#include <cuda_runtime.h>

#include <cmath>
#include <cstddef>
#include <cstdint>

#include "trainer/kernels/host_device.h"

namespace misstep::kernels::cuda {

inline constexpr std::size_t kQuadSize = 4;

struct Quad {
  float lanes[kQuadSize];
};

MISSTEP_INLINE Quad operator+(Quad left, const Quad& right) {
  for (std::size_t lane = 0; lane < kQuadSize; ++lane) left.lanes[lane] += right.lanes[lane];
  return left;
}

MISSTEP_INLINE Quad operator-(Quad left, const Quad& right) {
  for (std::size_t lane = 0; lane < kQuadSize; ++lane) left.lanes[lane] -= right.lanes[lane];
  return left;
}

MISSTEP_INLINE Quad operator*(Quad left, const Quad& right) {
  for (std::size_t lane = 0; lane < kQuadSize; ++lane) left.lanes[lane] *= right.lanes[lane];
  return left;
}

MISSTEP_INLINE Quad operator/(Quad left, const Quad& right) {
  for (std::size_t lane = 0; lane < kQuadSize; ++lane) left.lanes[lane] /= right.lanes[lane];
  return left;
}

/// True for null as well, since an absent buffer is never loaded.
MISSTEP_INLINE bool is_quad_aligned(const float* pointer) {
  return reinterpret_cast<std::uintptr_t>(pointer) % sizeof(float4) == 0;
}

/// The counterpart of `OneLane`, for aligned addresses.
struct FourLanes {
  using Value = Quad;
  static MISSTEP_INLINE Quad load(const float* from) {
    const float4 loaded = *reinterpret_cast<const float4*>(from);
    return {{loaded.x, loaded.y, loaded.z, loaded.w}};
  }
  static MISSTEP_INLINE void store(float* to, const Quad& value) {
    *reinterpret_cast<float4*>(to) = float4{value.lanes[0], value.lanes[1], value.lanes[2], value.lanes[3]};
  }
  static MISSTEP_INLINE Quad splat(float value) { return {{value, value, value, value}}; }
  static MISSTEP_INLINE Quad root(Quad value) {
    for (float& lane : value.lanes) lane = sqrtf(lane);
    return value;
  }
};

/// Loads from any address. Lanes beyond the `available` elements are zero.
MISSTEP_INLINE Quad load_padded(const float* from, std::size_t available) {
  if (available >= kQuadSize && is_quad_aligned(from)) return FourLanes::load(from);
  Quad value;
  for (std::size_t lane = 0; lane < kQuadSize; ++lane) value.lanes[lane] = lane < available ? from[lane] : 0.0F;
  return value;
}

/// Stores to any address, and no more than the `available` elements.
MISSTEP_INLINE void store_available(float* to, std::size_t available, const Quad& value) {
  if (available >= kQuadSize && is_quad_aligned(to)) return FourLanes::store(to, value);
  for (std::size_t lane = 0; lane < kQuadSize; ++lane) {
    if (lane < available) to[lane] = value.lanes[lane];
  }
}

}  // namespace misstep::kernels::cuda

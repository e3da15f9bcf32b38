#pragma once

#include <functional>

namespace misstep::emulation {

inline constexpr unsigned kMostBlockThreads = 1024;

/// Runs `thread` once for each of `blockDim.x` threads. Throws if some of them leave while others wait at a barrier.
void run_block(const std::function<void()>& thread, bool backwards);

}  // namespace misstep::emulation

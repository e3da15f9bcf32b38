#pragma once

namespace misstep {

/// For every subject. Each rank is a process on this machine.
inline constexpr int kMostRanksInRun = 64;

}  // namespace misstep

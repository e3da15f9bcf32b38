#pragma once

namespace misstep::worker {

/// They mean what they do for `misstep` itself.
inline constexpr int kExitBadInput = 2;
inline constexpr int kExitInconclusive = 3;

}  // namespace misstep::worker

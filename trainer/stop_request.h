#pragma once

#include <atomic>
#include <csignal>

namespace misstep {

/// Replaces the process's handler for SIGTERM with one that sets the result, for `TrainerOptions::stop_request`.
inline const std::atomic<bool>& catch_sigterm() {
  static constinit std::atomic<bool> received = false;
  std::signal(SIGTERM, [](int /*signal*/) { received = true; });
  return received;
}

}  // namespace misstep

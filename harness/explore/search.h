#pragma once

#include <cstddef>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "harness/engine/pool.h"
#include "harness/explore/coverage.h"
#include "harness/explore/judge.h"
#include "harness/explore/shrink.h"

namespace misstep::explore {

struct SearchOptions {
  std::size_t first = 0;    ///< Case 0 is run in any event, but is listed only if it is asked for or does not pass.
  std::size_t cases = 200;  ///< Gives each strategy about eight turns, so that it goes through most of its variants.
  std::size_t shard = 0;    ///< Of those cases, only the ones whose number leaves this remainder are run.
  std::size_t shards = 1;
  int shrink_budget = 400;           ///< In runs, so that shrinking costs at most twice what the search may.
  std::vector<std::string> allowed;  ///< Properties whose violation is no failure.
  /// Called from any thread, but from one at a time.
  std::function<void(const std::string&)> on_progress = [](const std::string& /*text*/) {};
};

struct NumberedTrial : Trial {
  std::size_t number = 0;
};

struct Failure {
  std::size_t number = 0;
  std::string found;  ///< The scenario file of the case as it was found.
  std::size_t faults_found = 0;
  Shrunk shrunk;
  std::string text;  ///< The scenario file of `shrunk`.
  /// Whether `text` failed again when it was read back and run. Unset after an interrupt.
  std::optional<bool> repeats;
};

struct Exploration {
  /// In order. If there is a failure it is the last, as it ran once it was shrunk.
  std::vector<NumberedTrial> trials;
  /// Unset if the first case's two runs could not be compared.
  std::optional<bool> deterministic;
  std::optional<Failure> failure;
  Coverage coverage;
  bool interrupted = false;
};

/// Runs cases until one fails, times out or cannot be run. The result does not depend on the size of the pool.
Exploration search(engine::Pool& pool, const Space& space, const SearchOptions& options);

}  // namespace misstep::explore

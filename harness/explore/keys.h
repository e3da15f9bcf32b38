#pragma once

// The keys of a scenario that a search may set.

#include <array>
#include <string>
#include <string_view>
#include <vector>

namespace misstep::explore {

/// These decide which batches, ranks and modules there are, and how much memory they take.
inline constexpr auto kShapeKeys = std::to_array<std::string_view>(
    {"trainer.ranks", "workload.model", "workload.batch_norm", "workload.batch_size", "workload.samples",
     "workload.epochs", "workload.width", "workload.depth", "workload.length"});

/// The choices that any trainer leaves to its user. The keys that say what a loop does about trouble are not here:
/// they are what is being tested.
inline constexpr auto kLoopKeys = std::to_array<std::string_view>(
    {"trainer.precision", "trainer.accumulation", "trainer.optimizer.name", "trainer.optimizer.momentum",
     "trainer.schedule.name", "trainer.schedule.every", "trainer.ema", "trainer.checkpoint.every",
     "trainer.activation_checkpointing", "trainer.patience.limit", "trainer.scaler.initial", "trainer.scaler.interval",
     "trainer.spike.windows", "trainer.early_stop.patience", "trainer.early_stop.every", "workload.dropout",
     "bucket_bytes"});

/// Those of the two lists that are varied even where the scenario writes them.
inline constexpr auto kRunKeys = std::to_array<std::string_view>(
    {"trainer.precision", "trainer.accumulation", "trainer.ranks", "workload.samples", "workload.epochs"});

inline std::vector<std::string> variable_keys() {
  std::vector<std::string> keys(kLoopKeys.begin(), kLoopKeys.end());
  keys.insert(keys.end(), kShapeKeys.begin(), kShapeKeys.end());
  return keys;
}

}  // namespace misstep::explore

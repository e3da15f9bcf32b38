#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>

#include "harness/scenario/scenario.h"

namespace misstep::engine::program {

/// Where the probe ends a run. It counts, and reads no clock: once there have been `updates`, the run ends after
/// `batches` or, from `least_batches` on, after so much `work`.
struct Budget {
  std::int64_t batches = 0;
  std::int64_t updates = 0;
  std::int64_t least_batches = 0;
  std::optional<double> work;  ///< Estimated from the tensors' sizes, in seconds of one core.
  /// Work does not end it until an update at this batch, or a later one, has shown how the loop fares after its faults.
  std::optional<std::int64_t> settled_from;
  bool awaits_moments = false;  ///< A cheap loop goes on further, to its first save and its first epoch's end.
};

/// A data loader with `from` batches ends after `to`.
struct Shortening {
  std::int64_t from = 0;
  std::int64_t to = 0;
  bool all_loaders = true;  ///< So does any other that is longer, such as an evaluation's.
};

/// What the probe is asked to do, beside the scenario's faults.
struct Plan {
  Budget budget;
  bool pretend = true;  ///< The user's own code is told that CUDA is there.
  bool fork = true;
  bool compiles = true;                ///< `torch.compile` does its work.
  std::optional<std::string> learned;  ///< The clean run's folder.
  double scale_factor = 1;
  std::optional<std::int64_t> trace_batch;
  std::optional<std::int64_t> logs_from;  ///< The batch from which each operation's values are logged.
  bool spoils = false;                    ///< The parameters that got no gradient in the clean run are filled with NaN.
  bool worsens = false;                   ///< Where a fault strikes the metric, that gets a little worse instead.
  std::uint64_t seed = 0;                 ///< For whatever the program does not seed.
  std::optional<std::filesystem::path> resumes;  ///< The folder of the run whose files it starts from.
  std::optional<std::int64_t> prepares_up_to;    ///< It stops, before this batch at the latest, for cases to be forked.
  std::optional<std::filesystem::path> prepared;  ///< The folder of such a run, from which this one is forked.
  std::optional<Shortening> shortening;
  bool digests_rows = false;  ///< Each sample gets a digest, and dropout is off, for a comparison of rank counts.
  double batch_factor = 1;    ///< On the batch size of each DataLoader.
};

/// Leaves it in the run's folder, where the probe looks. Throws std::system_error.
void write_plan(const std::filesystem::path& folder, const Scenario& scenario, const Plan& plan);

}  // namespace misstep::engine::program

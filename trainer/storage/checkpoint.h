#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "trainer/kernels/guard.h"
#include "trainer/model.h"
#include "trainer/state/flat_state.h"
#include "trainer/state/track_record.h"
#include "trainer/storage/safetensors.h"

namespace misstep {

/// Where a run stands between two windows.
struct Progress {
  std::int64_t batch = 0;   ///< The next one.
  std::int64_t window = 0;  ///< The next one.
  std::int64_t updates = 0;
  std::int64_t schedule_step = 0;
  std::int64_t exhausted_epoch = -1;  ///< The last one in which this rank's data ended early.
};

/// What may differ between ranks that hold the same weights.
struct RankState {
  NamedTensors buffers;
  kernels::GuardState guard{};
  Progress progress;
};

/// All that a run needs to go on. The data's order and dropout follow from the seed and the progress.
struct Checkpoint {
  NamedTensors tensors;  ///< The live ones, not copies.
  kernels::GuardState guard{};
  Progress progress;
  std::vector<RankState> peers;  ///< Of ranks 1 and up. The members above are rank 0's.
  TrackRecord record;
};

Checkpoint describe_state(const Model& model, const FlatState& flat, const kernels::GuardState& guard,
                          const Progress& progress);

/// The name of the first tensor that holds a NaN or an infinity.
std::optional<std::string> first_nonfinite(const Checkpoint& checkpoint);

TensorFile to_tensor_file(const Checkpoint& checkpoint);
std::filesystem::path checkpoint_path(const std::filesystem::path& folder, std::int64_t windows);
/// Of the checkpoint with the lowest validation loss. `keep` does not count it, and `list_checkpoints` leaves it out.
std::filesystem::path best_checkpoint_path(const std::filesystem::path& folder);

/// Writes the file whole or not at all, and only then removes the checkpoints before the last `keep`.
std::filesystem::path write_checkpoint(const std::filesystem::path& folder, const Checkpoint& checkpoint,
                                       std::int64_t keep, const WriteProgress& progress = {});

/// Fills `checkpoint`'s tensors in place, as `rank` saved them; a rank that the file does not have gets rank 0's.
/// If the file is refused, it throws and changes nothing.
void read_checkpoint(const std::filesystem::path& path, Checkpoint& checkpoint, int rank = 0);

/// The oldest first.
std::vector<std::filesystem::path> list_checkpoints(const std::filesystem::path& folder);
std::optional<std::filesystem::path> latest_checkpoint(const std::filesystem::path& folder);

}  // namespace misstep

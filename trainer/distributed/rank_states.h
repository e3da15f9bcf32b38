#pragma once

#include <ATen/core/Tensor.h>

#include <string_view>
#include <vector>

#include "trainer/distributed/communicator.h"
#include "trainer/model.h"
#include "trainer/storage/checkpoint.h"

namespace misstep {

/// Brings every rank's own state to rank 0, so that one file holds a whole checkpoint and one rename commits it.
/// All memory is taken at the start, because a save may come when it is short.
class RankStates {
 public:
  /// How the collective's purpose begins. Its result reaches nothing but the file.
  static constexpr std::string_view kPurpose = "rank states";

  RankStates(const std::vector<Buffer>& buffers, Communicator& communicator, at::Device device);

  /// A collective.
  void gather(const kernels::GuardState& guard, const Progress& progress);
  /// Ranks 1 and up as of the last `gather`. Their tensors last until the next.
  [[nodiscard]] std::vector<RankState> peers() const;

 private:
  struct Counters {
    kernels::GuardState guard;
    Progress progress;
  };

  [[nodiscard]] at::Tensor buffer_in_row(int rank, std::size_t buffer) const;

  const std::vector<Buffer>& buffers_;
  Communicator& communicator_;
  std::vector<std::int64_t> offsets_;  ///< Of each buffer in a row, in bytes, and then the row's length.
  at::Tensor rows_;
};

}  // namespace misstep

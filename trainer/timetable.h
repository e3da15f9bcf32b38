#pragma once

#include <cstdint>
#include <vector>

#include "trainer/policy.h"

namespace misstep {

/// The batches behind one update. Batches are numbered from the run's start, on across epochs.
struct Window {
  std::int64_t first = 0;
  std::int64_t end = 0;
  bool discard = false;  ///< A tail that is run and never applied.
};

/// Cuts a run into epochs, batches and windows, alike on every rank.
class Timetable {
 public:
  /// `samples` is per epoch over all ranks, and `batch_size` per rank.
  Timetable(const Policy& policy, std::int64_t samples, std::int64_t batch_size, std::int64_t epochs);

  [[nodiscard]] std::int64_t epochs() const { return epochs_; }
  [[nodiscard]] std::int64_t batches_per_epoch() const { return batches_per_epoch_; }
  [[nodiscard]] std::int64_t batches() const { return batches_per_epoch_ * epochs_; }
  [[nodiscard]] std::int64_t epoch_of(std::int64_t batch) const { return batch / batches_per_epoch_; }
  /// The updates that a run without a skip applies.
  [[nodiscard]] std::int64_t updates() const;
  [[nodiscard]] Window window_from(std::int64_t first) const;

 private:
  std::int64_t accumulation_;
  Tail tail_;
  std::int64_t epochs_;
  std::int64_t batches_per_epoch_ = 0;
};

/// Deals an epoch's samples out to the ranks by stride, so that a window holds the same samples however it is divided
/// among ranks and batches.
class Sampler {
 public:
  Sampler(std::int64_t samples, std::int64_t batch_size, int ranks, bool shuffle);

  std::vector<std::int64_t> deal(std::uint64_t seed, std::int64_t epoch, std::int64_t batch_in_epoch, int rank);

 private:
  std::int64_t batch_size_;
  int ranks_;
  bool shuffle_;
  std::int64_t epoch_ = -1;
  std::vector<std::int64_t> order_;
};

}  // namespace misstep

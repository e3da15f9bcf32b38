#pragma once

#include <algorithm>
#include <cstdint>
#include <span>
#include <utility>
#include <vector>

#include "harness/history/whole_run_events.h"

namespace misstep::probe {

/// Lists the samples of the run's first epochs.
class SampleLog {
 public:
  void epoch_begins(history::LoaderPass pass) {
    is_listing_ = passes_.size() < kMostPasses;
    if (is_listing_) passes_.push_back(std::move(pass));
  }

  [[nodiscard]] bool is_listing() const { return is_listing_; }

  /// By their numbers if the pass has a `size`, and otherwise by their digests.
  void drew(std::int64_t batch, std::span<const std::int64_t> samples) {
    if (!is_listing_) return;
    history::LoaderPass& pass = passes_.back();
    std::vector<std::int64_t>& listed = pass.size ? pass.indices : pass.rows;
    if (listed.empty()) pass.batch = batch;
    pass.batch_size = std::max(pass.batch_size, std::ssize(samples));
    listed.insert(listed.end(), samples.begin(), samples.end());
    is_listing_ = listed.size() < kMostSamples;
  }

  /// It had all of its batches.
  void epoch_ended() {
    if (std::exchange(is_listing_, false)) passes_.back().complete = true;
  }

  [[nodiscard]] const std::vector<history::LoaderPass>& passes() const { return passes_; }

 private:
  // A mistake in the order or the shares shows within so many, and they bound the history's size.
  static constexpr std::size_t kMostPasses = 4;
  static constexpr std::size_t kMostSamples = 4096;

  std::vector<history::LoaderPass> passes_;
  bool is_listing_ = false;
};

}  // namespace misstep::probe

#include "harness/engine/subjects/program/shortening.h"

#include <algorithm>

namespace misstep::engine::program {
namespace {

/// An epoch keeps one window to settle in and one to strike, and enough samples to show their order.
constexpr std::int64_t kWindowsOfShortEpoch = 2;
constexpr std::int64_t kLeastBatchesOfShortEpoch = 4;
/// An evaluation to compare with, one to strike, and one to show that the run went on.
constexpr std::int64_t kEpochsWanted = 3;
/// Past the usual patiences of early stopping, which go up to 20.
constexpr std::int64_t kMostShortEpochs = 24;
constexpr double kWorkOfShortEpochs = 8;

}  // namespace

std::optional<Shortening> shortening_for(const checker::CleanRun& loop) {
  const history::End& end = loop.survey.ranks[0].end;
  const auto has_that_length = [&](const checker::Survey::Rank& rank) {
    return rank.end.epoch_batches == end.epoch_batches;
  };
  if (!end.epoch_batches || !std::ranges::all_of(loop.survey.ranks, has_that_length)) return std::nullopt;
  const std::int64_t windows = std::max(kWindowsOfShortEpoch, kLeastBatchesOfShortEpoch / loop.window);
  // A loop that counts its batches from elsewhere would miss the end of a short epoch, and seem to leak its tail.
  const std::int64_t tail = end.follows_loader.value_or(false) ? *end.epoch_batches % loop.window : 0;
  const Shortening shortening{*end.epoch_batches, windows * loop.window + tail};
  return shortening.from >= 2 * shortening.to ? std::optional(shortening) : std::nullopt;
}

bool needs_shortening(const checker::CleanRun& loop) {
  const std::optional<Shortening> shortening = shortening_for(loop);
  return shortening && loop.end.cut && !loop.sound_until && loop.main().updates > 0 &&
         loop.batches <= kEpochsWanted * shortening->from;
}

Budget shortened_budget(const Shortening& shortening, const checker::CleanRun& loop) {
  return {.batches = kMostShortEpochs * shortening.to + 1,
          .updates = 1,
          .least_batches = shortening.to + loop.window + 1,
          .work = kWorkOfShortEpochs};
}

}  // namespace misstep::engine::program

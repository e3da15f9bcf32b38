#include "harness/checker/windows/window_reader.h"

#include <algorithm>
#include <utility>

namespace misstep::checker {

WindowReader::WindowReader(const history::History& history, const RunEnd& end, Reading reading)
    : reading_(std::move(reading)) {
  for (history::History& launch : history.launches()) {
    parts_.push_back({std::move(launch), parts_.size() < end.killed.size() ? end.killed[parts_.size()] : end});
  }
  for (std::size_t later = parts_.size() - 1; later > 0; --later) {
    parts_[later - 1].rolled_back_from =
        std::min(parts_[later].rolled_back_from, parts_[later].end.first_window.value_or(INT64_MAX));
  }
  // A launch that could not start has no window, and took none back.
  while (parts_.size() > 1 && !parts_.back().end.first_window) parts_.pop_back();
  open(0);
}

void WindowReader::open(std::size_t part) {
  part_ = part;
  ranks_.clear();
  const history::History& launch = parts_[part].history;
  ledger_.emplace(launch, reading_.optimizer, parts_[part].end.passed);
  for (int rank = 0; rank < launch.ranks(); ++rank) ranks_.emplace_back(*ledger_, rank, launch.source(), reading_);
}

std::optional<Window> WindowReader::next() {
  const auto done = [&] { return std::ranges::all_of(ranks_, &RankReader::done); };
  const auto has_successor = [&] { return part_ + 1 < parts_.size(); };
  Window window{.index = index_};
  for (; has_successor() && (index_ >= parts_[part_].rolled_back_from || done()); window.resumed = true)
    open(part_ + 1);
  if (done()) return std::nullopt;
  ++index_;
  for (RankReader& rank : ranks_) {
    window.ranks.push_back(rank.next());
    if (has_successor()) window.ranks.back().ending.reset();
  }
  window.quiet = !window.troubled() && !after_trouble_;
  after_trouble_ = std::ranges::any_of(
      window.ranks, [](const RankWindow& rank) { return !rank.batches.empty() && rank.batches.back().troubled(); });
  return window;
}

}  // namespace misstep::checker

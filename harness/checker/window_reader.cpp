#include "harness/checker/window_reader.h"

#include <algorithm>
#include <utility>

#include "harness/support/overloaded.h"

namespace misstep::checker {
namespace {

using namespace history;

bool trails_a_window(const Event& event) {
  return std::holds_alternative<Checkpoint>(event) || std::holds_alternative<Evaluation>(event) ||
         std::holds_alternative<Collective>(event);
}

/// Batches are in order, and a window may hold very many.
BatchRecord* find_batch(RankWindow& window, std::int64_t number) {
  const auto found = std::ranges::lower_bound(window.batches, number, {}, &BatchRecord::number);
  return found != window.batches.end() && found->number() == number ? &*found : nullptr;
}

}  // namespace

RankReader::RankReader(const History& history, int rank, const RunEnd& end, std::size_t faults)
    : stream_(history.stream(rank)), rank_(rank), collectives_left_(end.matched_collectives), faults_(faults) {
  advance();
}

void RankReader::advance() {
  upcoming_ = stream_.next();
  if (!upcoming_) return;
  if (const auto* end = std::get_if<End>(&*upcoming_)) {
    ending_ = end->ending;
    upcoming_.reset();
  } else if (std::holds_alternative<Collective>(*upcoming_) && collectives_left_-- == 0) {
    upcoming_.reset();
  }
}

RankWindow RankReader::next() {
  RankWindow window{.rank = rank_, .before = state_, .scale_at_start = state_.scale};
  if (done()) return window;
  for (; upcoming_ && (!window.end || trails_a_window(*upcoming_)); advance()) take(std::move(*upcoming_), window);
  for (const FaultFired& fault : window.faults) {
    BatchRecord* batch = find_batch(window, fault.batch);
    if (batch != nullptr && !batch->has_fault({fault.kind})) batch->faults.push_back(fault.kind);
  }
  if (done()) window.ending = ending_;
  state_ = window.after();
  return window;
}

void RankReader::require(bool holds, const char* cause) const {
  if (!holds) throw InputError(stream_.place(), cause);
}

void RankReader::take(Event event, RankWindow& window) {
  const auto pass = [&]() -> Pass& {
    require(!window.batches.empty() && !window.batches.back().passes.empty(), "no forward pass has begun");
    return window.batches.back().passes.back();
  };
  std::visit(Overloaded{
                 [&](Start& start) {
                   require(!start_, "this rank has started already");
                   // The memory limit under which a resumed rank built its model belongs to no batch that it will run.
                   if (start.window) window.faults.clear();
                   window.before = start.state;
                   window.scale_at_start = start.state.scale;
                   start_ = std::move(start);
                 },
                 [&](Batch& batch) {
                   require(start_.has_value(), "this rank has not started");
                   require(std::exchange(last_batch_, batch.batch) < batch.batch, "batch numbers must rise");
                   window.batches.push_back({std::move(batch)});
                 },
                 [&](Forward& forward) {
                   require(!window.batches.empty(), "no batch has begun in this window");
                   window.batches.back().passes.push_back({forward});
                   in_collective_ = false;
                 },
                 [&](Loss& loss) { pass().loss = std::move(loss); },
                 [&](Backward& backward) {
                   require(pass().loss && !pass().backward, "a backward pass needs a loss of its own before it");
                   pass().backward = std::move(backward);
                 },
                 [&](OutOfMemory& failure) {
                   if (failure.phase == Phase::update) {
                     window.out_of_memory_in_update = true;
                   } else {
                     pass().out_of_memory = true;
                     pass().bucket_had_left = in_collective_;
                   }
                 },
                 [&](Collective& /*collective*/) { in_collective_ = true; },
                 [&](Gradient& gradient) { window.gradient = std::move(gradient); },
                 [&](WindowEnd& end) {
                   require(start_ && window.gradient, "a window needs a \"gradient\" event before its end");
                   window.end = std::move(end);
                 },
                 [&](FaultFired& fault) {
                   require(std::cmp_less(fault.index, faults_), "the scenario has no such fault");
                   if (fault.state) window.before = *fault.state;
                   window.faults.push_back(std::move(fault));
                 },
                 [&](NonFinite& first) {
                   if (BatchRecord* batch = find_batch(window, first.batch)) batch->first_nonfinite = std::move(first);
                 },
                 [&](Checkpoint& checkpoint) { window.checkpoints.push_back(checkpoint); },
                 [&](Evaluation& evaluation) { evaluation_ = evaluation; },
                 [](End& /*end*/) {},
                 [](Clip& /*clip*/) {},
                 [](Launch& /*launch*/) {},
             },
             event);
}

WindowReader::WindowReader(const History& history, const Scenario& scenario, const RunEnd& end)
    : faults_(scenario.faults.size()) {
  for (History& launch : history.launches()) {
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
  const History& launch = parts_[part].history;
  ranks_.reserve(launch.ranks());
  for (int rank = 0; rank < launch.ranks(); ++rank) ranks_.emplace_back(launch, rank, parts_[part].end, faults_);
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
  return window;
}

}  // namespace misstep::checker

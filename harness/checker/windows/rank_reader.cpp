// Gathers a rank's events into batches and updates. cutting.cpp makes windows of those.

#include "harness/checker/windows/rank_reader.h"

#include <algorithm>
#include <utility>

#include "harness/support/overloaded.h"

namespace misstep::checker {
namespace {

template <typename... Types>
bool is_any_of(const history::Event& event) {
  return (std::holds_alternative<Types>(event) || ...);
}

bool trails_a_window(const history::Event& event) {
  using namespace history;
  // A preemption's SIGKILL may come in a save.
  const auto* fault = std::get_if<FaultFired>(&event);
  return (fault != nullptr && (strikes_metric(fault->kind) || fault->kind == FaultKind::preempt)) ||
         is_any_of<Checkpoint, Evaluation, Collective, End, Metric, Parameters, LoaderPass>(event);
}

}  // namespace

RankReader::RankReader(Ledger& ledger, int rank, std::string source, const Reading& reading)
    : ledger_(ledger), rank_(rank), place_{std::move(source)}, reading_(reading) {}

bool RankReader::done() {
  while (ready_.empty() && !finished_) take(ledger_.next(rank_));
  return ready_.empty();
}

RankWindow RankReader::next() {
  if (done()) {
    RankWindow empty{.rank = rank_, .before = state_};
    empty.scale_at_start = empty.scale = empty.scale_after = state_.scale;
    empty.poisoned_before = empty.poisoned_after = start_ && poison_in(state_) > poison_in(start_->state);
    return empty;
  }
  RankWindow window = std::move(ready_.front());
  ready_.pop_front();
  return window;
}

void RankReader::require(bool holds, const char* cause) const {
  if (!holds) throw InputError(place_, cause);
}

/// Batches are in order, and a window may hold very many.
BatchRecord* RankReader::find_batch(std::int64_t number) {
  const auto found = std::ranges::lower_bound(batches_, number, {}, &BatchRecord::number);
  return found != batches_.end() && found->number() == number ? &*found : nullptr;
}

Pass& RankReader::last_pass() {
  require(!batches_.empty() && !batches_.back().passes.empty(), "no forward pass has begun");
  return batches_.back().passes.back();
}

void RankReader::take(Ledger::Entry entry) {
  using namespace history;
  place_.line = entry.line;
  const auto is_ours = [&](const auto& event) { return event.lane.value_or(0) == reading_.optimizer; };
  const bool update_is_open = !updates_.empty() && !updates_.back().end;
  if (!trails_a_window(entry.event)) {
    // A program's batch may go on after an update, as with a GAN's second loss, so only the next batch ends it.
    if (!reading_.usual_size && !update_is_open) emit_updates();
    open_ = true;
  }
  std::visit(
      Overloaded{
          [&](Start& start) {
            if (!is_ours(start)) return;
            require(!start_, "this rank has started already");
            // The memory limit under which a resumed rank built its model belongs to no batch that it will run.
            if (start.window) faults_.clear();
            open_ = !start.window;  // It may have been preempted in its last window, and have nothing left to do.
            state_ = start.state;
            scale_before_drift_ = state_.scale;
            start_ = std::move(start);
          },
          [&](Batch& batch) { take_batch(std::move(batch)); },
          [&](Forward& forward) {
            require(!batches_.empty(), "no batch has begun in this window");
            batches_.back().passes.push_back({std::move(forward)});
            in_collective_ = false;
          },
          [&](Loss& loss) {
            if (!last_pass().bad_loss()) last_pass().loss = std::move(loss);
          },
          [&](Backward& backward) { take_backward(std::move(backward), std::move(entry.contribution)); },
          [&](OutOfMemory& failure) {
            if (failure.phase != Phase::update) {
              last_pass().out_of_memory = true;
              last_pass().bucket_had_left = in_collective_;
            } else if (update_is_open) {
              updates_.back().out_of_memory_in_update = true;
            } else if (!batches_.empty()) {
              batches_.back().out_of_memory_in_update = true;
            }
          },
          [&](Collective& /*collective*/) { in_collective_ = true; },
          [&](Gradient& gradient) {
            if (!is_ours(gradient)) return;
            require(start_.has_value(), "this optimizer has no \"start\" event");
            require(!reading_.usual_size || !batches_.empty(), "no batch has begun");
            if (update_is_open) updates_.pop_back();
            updates_.push_back({.gradient = std::move(gradient),
                                .weights = {std::move(*entry.composition)},
                                .collectives = entry.collectives});
          },
          [&](WindowEnd& end) {
            if (!is_ours(end)) return;
            require(update_is_open, "a window needs a \"gradient\" event before its end");
            updates_.back().end = std::move(end);
            open_ = false;
          },
          [&](FaultFired& fault) { take_fault(std::move(fault)); },
          [&](NonFinite& first) {
            const auto traced = reading_.origins.find({rank_, first.batch});
            if (BatchRecord* batch = find_batch(first.batch))
              batch->first_nonfinite = traced != reading_.origins.end() ? traced->second : first;
          },
          [&](Checkpoint& checkpoint) { saves_.push_back({std::move(checkpoint), newest_ ? newest_->batch : 0}); },
          [&](Evaluation& evaluation) { evaluation_ = evaluation; },
          [&](Metric& metric) {
            if (!reading_.usual_size && !updates_.empty()) updates_.back().metric = std::move(metric);
          },
          [&](End& end) { finish(end); },
          [](auto& /*other*/) {},
      },
      entry.event);
}

void RankReader::take_batch(history::Batch batch) {
  require(start_ || reading_.usual_size, "this rank has not started");
  require(!newest_ || newest_->batch < batch.batch, "batch numbers must rise");
  BatchRecord record{.batch = batch, .first_of_epoch = newest_ && newest_->epoch != batch.epoch};
  // Some faults strike just before their batch begins.
  for (auto fault = faults_.rbegin(); fault != faults_.rend() && fault->batch >= batch.batch; ++fault) {
    if (fault->batch == batch.batch) record.faults.insert(record.faults.begin(), *fault);
  }
  if (!batches_.empty()) batches_.back().last_of_epoch = record.first_of_epoch;
  newest_ = std::move(batch);
  if (reading_.usual_size) {
    emit_updates();
    emit_idle_before(newest_->batch);
  }
  batches_.push_back(std::move(record));
}

void RankReader::take_backward(history::Backward backward, std::shared_ptr<Contribution> contribution) {
  const history::Forward forward = last_pass().forward;
  BatchRecord& batch = batches_.back();
  batch.ran_backward |= backward.completed;
  batch.gave_gradient |= !backward.added.zero();
  batch.bad_gradient |= backward.completed && !backward.added.finite();
  if (!contribution) return;
  if (last_pass().backward) batch.passes.push_back({{forward.first_sample, forward.samples, forward.units}});
  last_pass().backward = std::move(backward);
  last_pass().contribution = std::move(contribution);
}

void RankReader::take_fault(history::FaultFired fault) {
  require(std::cmp_less(fault.index, reading_.faults), "the scenario has no such fault");
  if (fault.state) state_ = *std::exchange(fault.state, std::nullopt);
  if (BatchRecord* batch = find_batch(fault.batch)) batch->faults.push_back(fault);
  faults_.push_back(std::move(fault));
}

}  // namespace misstep::checker

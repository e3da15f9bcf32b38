// Where one of a rank's windows ends and the next begins.

#include <algorithm>
#include <cmath>
#include <utility>

#include "harness/checker/windows/rank_reader.h"
#include "harness/support/assert.h"

namespace misstep::checker {
namespace {

/// Batches whose gradient waits for an update are held, in case one comes. Past this many, none is expected.
constexpr std::int64_t kMostBatchesHeld = 2048;
/// Below this scale the gradients that enter the loss are denormal, and too coarse to tell a weight.
constexpr double kSmallestMeasurableScale = 1e-30;

bool waits_for_update(const BatchRecord& batch) {
  return std::ranges::any_of(batch.passes,
                             [](const Pass& pass) { return pass.contribution && pass.contribution->pending(); });
}

bool state_changed(const RankWindow& window) {
  const auto moment = [](const history::State& state) { return state.first_moment ? state.first_moment->digest : ""; };
  const history::State& after = window.after();
  return after.weights.digest != window.before.weights.digest ||
         after.optimizer.digest != window.before.optimizer.digest || moment(after) != moment(window.before);
}

template <typename Item>
std::vector<Item> take_up_to(std::deque<Item>& items, std::int64_t batch) {
  std::vector<Item> taken;
  for (; !items.empty() && items.front().batch <= batch; items.pop_front()) taken.push_back(std::move(items.front()));
  return taken;
}

}  // namespace

/// A window without an update has the usual size, or ends with its epoch.
std::size_t RankReader::idle_size() const {
  std::size_t size = 1;
  while (std::cmp_less(size, *reading_.usual_size) && size < batches_.size() && !batches_[size - 1].last_of_epoch)
    ++size;
  return size;
}

/// Emits the whole windows before `first_needed` from which no update can take anything.
void RankReader::emit_idle_before(std::int64_t first_needed) {
  const std::int64_t usual = *reading_.usual_size;
  while (!batches_.empty() && (std::ssize(batches_) >= usual || batches_.back().last_of_epoch || !updates_.empty())) {
    const std::size_t size = idle_size();
    const BatchRecord& last = batches_[size - 1];
    const bool is_whole = std::cmp_equal(size, usual) || last.last_of_epoch;
    const bool is_held =
        updates_.empty() && std::ssize(batches_) < 2 * usual + kMostBatchesHeld &&
        std::any_of(batches_.begin(), batches_.begin() + static_cast<std::ptrdiff_t>(size), waits_for_update);
    if (!is_whole || is_held || last.number() >= first_needed) return;
    emit({.closed = true}, size);
  }
}

void RankReader::emit_updates() {
  if (updates_.empty()) return;
  if (reading_.usual_size) {
    std::int64_t first_needed = batches_.back().number();
    for (const Share& share : updates_.front().weights.composition.shares()) {
      if (share.of->rank == rank_ && !share.of->empty && !share.of->used)
        first_needed = std::min(first_needed, share.of->batch);
    }
    emit_idle_before(first_needed);
    // What is left before the first batch that the update holds belongs to it only as far as it fills the window.
    std::size_t excess = 0;
    while (std::cmp_greater(batches_.size() - excess, *reading_.usual_size) && batches_[excess].number() < first_needed)
      ++excess;
    if (excess > 0) emit({.closed = true}, excess);
  }
  for (std::size_t i = 0; i < updates_.size(); ++i) {
    const bool is_followed = reading_.usual_size && i + 1 < updates_.size();
    const std::optional<BatchRecord> shared = is_followed ? std::optional(batches_.back()) : std::nullopt;
    updates_[i].closed = updates_[i].end.has_value();
    updates_[i].repeats_batch = i > 0;
    emit(std::move(updates_[i]), batches_.size());
    if (shared) batches_.push_back(*shared);
  }
  updates_.clear();
}

void RankReader::finish(const history::End& end) {
  finished_ = true;
  const bool cut = end.cut.value_or(false);
  const bool completed = end.ending == history::Ending::completed && !reading_.left_loop;
  const bool had_update = !updates_.empty();
  emit_updates();
  if (!reading_.usual_size && open_ && !had_update) emit({}, batches_.size());
  while (!batches_.empty()) {
    const std::size_t size = idle_size();
    const bool is_whole = std::cmp_equal(size, *reading_.usual_size);
    emit({.closed = size < batches_.size() || (completed && (!cut || is_whole))}, size);
  }
  if (ready_.empty()) return;
  const bool left = end.ending == history::Ending::completed && reading_.left_loop;
  ready_.back().ending = left ? history::Ending::stopped : end.ending;
}

void RankReader::emit(RankWindow window, std::size_t batches) {
  MISSTEP_ASSERT(batches <= batches_.size() && (window.gradient || !window.end));
  const auto end = batches_.begin() + static_cast<std::ptrdiff_t>(batches);
  window.batches.assign(std::make_move_iterator(batches_.begin()), std::make_move_iterator(end));
  batches_.erase(batches_.begin(), end);
  const std::int64_t last = batches_.empty() ? INT64_MAX : window.batches.back().number();
  window.faults = take_up_to(faults_, last);
  window.saves = take_up_to(saves_, last);
  window.rank = rank_;
  window.before = state_;
  window.out_of_memory_in_update |= std::ranges::any_of(window.batches, &BatchRecord::out_of_memory_in_update);
  window.applied = state_changed(window);

  if (reading_.usual_size) {
    const double of_batch = window.batches.back().batch.scale;
    window.scale_at_start = window.batches.front().batch.scale;
    window.scale = window.gradient ? window.gradient->scale.value_or(of_batch) : of_batch;
    window.scale_after = window.end         ? window.end->state.scale
                         : batches_.empty() ? newest_->scale
                                            : batches_.front().batch.scale;
    // A program's state is read late, and may have changed beside the step. A schedule may start at a rate of zero.
    if (window.end && window.end->changed)
      window.applied = window.applied && *window.end->changed;
    else if (window.end && window.end->lr == 0 && window.end->multiplier > 0)
      window.applied |= window.gradient->held.finite();
  } else {
    window.scale_at_start = scale_before_drift_;
    window.scale = state_.scale;
    window.scale_after = window.after().scale;
    window.scale_drifted = window.scale != window.scale_at_start;
  }
  // A mask among the parameters may be infinite from the start.
  const auto is_poisoned = [&](const history::State& state) {
    return poison_in(state) > (start_ ? poison_in(start_->state) : 0) || !std::isfinite(state.scale);
  };
  window.poisoned_before = is_poisoned(window.before);
  window.poisoned_after = is_poisoned(window.after());
  if (window.gradient) weigh(window);

  state_ = window.after();
  scale_before_drift_ = state_.scale;
  ++windows_;
  ready_.push_back(std::move(window));
}

void RankReader::weigh(RankWindow& window) const {
  Weights& weights = window.weights;
  weights.measured = window.end && weights.composition.measured && window.gradient->held.finite() &&
                     std::isfinite(window.end->multiplier) && window.scale > kSmallestMeasurableScale;
  // A step may divide what its buffers hold, and that cannot be told from its learning rate.
  weights.one_term = !window.gradient->buffered.value_or(false);
  const Contribution::Use use{windows_, window.batches.empty() ? -1 : window.batches.back().number(),
                              window.gradient->source, window.gradient->optimizer};
  for (const Share& share : weights.composition.shares()) {
    Contribution& pass = *share.of;
    if (pass.rank == rank_ && !pass.empty) {
      // Two optimizers may share a part of the model on purpose.
      const bool is_shared = pass.used && pass.used->batch == use.batch && !pass.used->by_same_optimizer(use);
      if (pass.used && !is_shared && !weights.stale && share.factor != 0)
        weights.stale = {pass.batch, pass.used->window};
      if (!pass.used) pass.used = use;
    }
    const double weight = weights.measured ? share.factor * pass.seed * window.end->multiplier : 0;
    if (!std::isfinite(weight) && pass.empty) continue;
    weights.measured = weights.measured && std::isfinite(weight);
    Weights::OfBatch& batch = weights.of_batch[{pass.rank, pass.batch}];
    if (!pass.empty) {
      weights.one_term = weights.one_term && batch.empty && pass.one_term;
      weights.linear = weights.linear && pass.linear;
    }
    batch = {batch.weight + weight, pass.units, pass.samples, batch.empty && pass.empty, pass.weighted_units};
    weights.of_pass[&pass] = weight;
  }
  if (weights.measured) return;
  weights.of_batch.clear();
  weights.of_pass.clear();
}

}  // namespace misstep::checker

#include "harness/checker/policy/answers.h"

#include <algorithm>
#include <utility>

namespace misstep::checker {
namespace {

bool was_used(const BatchRecord& batch) {
  return std::ranges::any_of(batch.passes,
                             [](const Pass& pass) { return pass.contribution && pass.contribution->used; });
}

bool has_sound_gradient(const RankWindow& rank) {
  return std::ranges::any_of(rank.batches, [](const BatchRecord& batch) {
    return !batch.troubled() && batch.gave_gradient && batch.contributed();
  });
}

/// A sound batch's gradient was thrown away, and no bad gradient had spoilt it.
bool drops_sound_batches(const Window& window, const RankWindow& rank) {
  // A tail may be dropped whatever is in it.
  const bool may_be_tail = rank.batches.back().last_of_epoch || rank.ending;
  return !has_bad_pass(window) && !rank.applied && !may_be_tail && has_sound_gradient(rank);
}

}  // namespace

bool has_bad_pass(const Window& window) {
  return std::ranges::any_of(
      window.ranks, [](const RankWindow& any) { return std::ranges::any_of(any.batches, &BatchRecord::bad_gradient); });
}

bool summed_bad_gradient(const RankWindow& rank) {
  if (rank.gradient) return !rank.gradient->held.finite() || rank.weights.composition.repaired;
  return std::ranges::any_of(rank.batches, [](const BatchRecord& batch) {
    return std::ranges::any_of(batch.passes, [](const Pass& pass) {
      return pass.ran_backward() &&
             !(pass.backward->added.finite() && pass.backward->after.value_or(pass.backward->before).finite());
    });
  });
}

Answers answers_in(const Window& window, const RankWindow& rank, bool buffers_move) {
  Answers answers;
  if (rank.batches.empty() || rank.repeats_batch) return answers;
  for (const BatchRecord& batch : rank.batches) {
    if (!batch.bad_loss() || !rank.closed || (rank.stopped() && &batch == &rank.batches.back())) continue;
    Answers::ToBadLoss& answer = answers.bad_losses.emplace_back(Answers::ToBadLoss{&batch, {}, was_used(batch)});
    const bool cost_its_window = batch.bad_gradient && !rank.applied && has_sound_gradient(rank);
    if (!answer.entered && !cost_its_window && !drops_sound_batches(window, rank))
      answer.fits.push_back(BadLoss::drop_batch);
    if (!rank.applied) answer.fits.push_back(BadLoss::drop_window);
    if (batch.gave_gradient) answer.fits.insert(answer.fits.begin(), BadLoss::backward);
  }
  const bool is_bad = summed_bad_gradient(rank);
  if (is_bad && rank.applied) {
    answers.bad_grads = {rank.gradient->held.finite() ? BadGrads::zero : BadGrads::apply};
  } else if (is_bad && rank.stopped()) {
    answers.bad_grads = {BadGrads::stop, BadGrads::skip};
  } else if (is_bad && rank.closed) {
    answers.bad_grads = {BadGrads::skip};
  }
  if (rank.out_of_memory() && (rank.ending == history::Ending::out_of_memory || rank.stopped())) {
    answers.oom = {Oom::stop};
  } else if (rank.out_of_memory() && rank.closed && !rank.applied) {
    answers.oom = {Oom::drop_window};
  }
  if (buffers_move && rank.end && !rank.applied && window.troubled()) {
    const bool same = rank.after().buffers.digest == rank.before.buffers.digest;
    answers.buffers = same ? OnSkipPolicy::Buffers::restore : OnSkipPolicy::Buffers::keep;
  }
  return answers;
}

std::optional<ScheduleOverSkip> SkipFollower::follow(const Window& window) {
  using Schedule = OnSkipPolicy::Schedule;
  const RankWindow& rank = window.ranks[0];
  if (clean_.pace() != Pace::update || rank.batches.empty()) return std::nullopt;
  std::optional<ScheduleOverSkip> found;
  if (rank.end && skip_) {
    const Skip skip = *std::exchange(skip_, std::nullopt);
    if (rank.end->lr != skip.rate) found = {Schedule::advance, skip.where};
    // An unchanged rate shows that the schedule held only if it would have moved.
    else if (skip.would_move)
      found = {Schedule::hold, skip.where};
  }
  if (rank.applied || !window.troubled() || skip_) return found;
  // Until its first fault a run is the clean one, which so tells the rate of a window that never reached the optimizer.
  const auto same = clean_.at(rank.batches.back().number());
  const bool has_same = survey_.before_faults(rank.batches.front().number() - 1) && same != clean_.points().end();
  if (!rank.end && !has_same) return found;
  const bool would_move = has_same && same + 1 != clean_.points().end() && same[1].rate != same->rate;
  skip_ = {rank.end ? rank.end->lr : same->rate, would_move, *window.first_trouble()};
  return found;
}

}  // namespace misstep::checker

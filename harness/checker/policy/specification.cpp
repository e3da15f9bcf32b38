#include "harness/checker/policy/specification.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <cfloat>
#include <cmath>

namespace misstep::checker {
namespace {

/// Each call of one of these takes a step. Another optimizer may search, accumulate or skip by itself.
constexpr std::array kPlainOptimizers{"SGD", "Adam", "AdamW"};
constexpr double kHalfEpsilon = 0x1p-7;

/// Whether an update that was due may have left every bit as it was.
bool step_is_invisible(const Policy& policy, const RankWindow& rank, const history::Start& start) {
  const history::Summary& gradient = rank.gradient->held;
  if (rank.poisoned_before || gradient.zero()) return true;
  if (start.optimizer && std::ranges::count(kPlainOptimizers, *start.optimizer) == 0) return true;
  // What `bad_grads: zero` leaves of a gradient is not recorded, and may be nothing.
  if (!gradient.finite()) return policy.bad_grads == BadGrads::zero;
  if (rank.before.first_moment) return false;
  // A loop that skipped by mistake reports no multiplier, which must not excuse it.
  const double factor = rank.end->multiplier > 0 ? rank.end->multiplier * rank.end->clip : 1 / rank.scale;
  const double epsilon = start.precision.value_or(Precision::fp32) == Precision::fp32 ? FLT_EPSILON : kHalfEpsilon;
  return rank.end->lr * factor * gradient.norm <= epsilon * rank.before.weights.norm;
}

/// Under a square root, say, an infinite loss has a gradient of zero, which the loop merely follows.
bool is_zero_by_itself(const RankWindow& rank) {
  return std::ranges::any_of(rank.batches, [](const BatchRecord& batch) {
    return batch.ran_backward && !batch.gave_gradient && batch.has_loss() && std::isinf(batch.loss()->value);
  });
}

}  // namespace

Specification::Specification(const KnownPolicy& policy, const Calendar& calendar)
    : known_(policy),
      policy_(policy.values),
      calendar_(&calendar),
      counters_(policy_.ranks, {ScalerModel(policy_.scaler.value_or(ScalerPolicy{}))}) {}

Specification::Specification(const KnownPolicy& policy, const OptimizerProfile& profile, const Survey& survey, bool cut)
    : known_(policy),
      policy_(policy.values),
      profile_(&profile),
      tails_(std::in_place, survey, profile.usual_size, cut, profile.others_sites),
      skips_(std::in_place, profile.rates, survey),
      counters_(survey.ranks.size(), {ScalerModel(policy_.scaler.value_or(ScalerPolicy{}))}) {}

Rulings Specification::rule(const Window& window, const std::optional<history::Start>& start) {
  Rulings rulings{.ranks = std::vector<Ruling>(window.ranks.size())};
  if (calendar_ != nullptr) {
    rulings.declared = calendar_->window_from(next_batch_);
    next_batch_ = rulings.declared.last + 1;
  } else {
    rulings.tail = tails_->find(window, window.ranks[0]);
    rulings.over_skip = skips_->follow(window);
  }
  const auto every = [&](std::int64_t period) { return (window.index + 1) % period == 0; };
  if (calendar_ != nullptr && known_.scenario.evaluates()) {
    const std::optional<std::int64_t> period = policy_.early_stop.value_or(EarlyStopPolicy{}).every;
    rulings.evaluation_due =
        period ? every(*period) : calendar_->epoch_of(next_batch_) > calendar_->epoch_of(rulings.declared.first);
  }
  rulings.replica_check_due = policy_.replica_check && (every(*policy_.replica_check) || rulings.evaluation_due ||
                                                        (policy_.checkpoint && every(policy_.checkpoint->every)) ||
                                                        (calendar_ != nullptr && next_batch_ == calendar_->batches()));
  rulings.replicas_differ =
      window.complete() && std::ranges::any_of(window.ranks, [&](const RankWindow& rank) {
        const RankWindow& first = window.ranks[0];
        return rank.after().weights.digest != first.after().weights.digest || rank.scale_after != first.scale_after;
      });

  std::vector<Facts> facts;
  for (const RankWindow& rank : window.ranks) {
    facts.push_back(gather(rank, rulings.declared, start && start->mixes_samples, rulings.ranks[rank.rank]));
    if (calendar_ != nullptr && !derailed_) compare_batches(window, rank, rulings);
    if (known_.exhaustive) continue;
    bool& buffers_move = counters_[rank.rank].buffers_move;
    rulings.ranks[rank.rank].answers = answers_in(window, rank, buffers_move);
    buffers_move |= window.index > 0 && rank.applied && rank.after().buffers.digest != rank.before.buffers.digest;
  }
  // Once the loop's windows are not the policy's, all that the policy would say of later ones is an echo.
  derailed_ = derailed_ || rulings.stray_batch || rulings.missing_batch;
  if (derailed_) return rulings;
  // A loop may stop by leaving its window open, as one that raises at a bad loss does.
  for (const RankWindow& rank : window.ranks) {
    if (!rank.stopped() || rank.gradient || rank.batches.empty()) continue;
    rulings.ranks[rank.rank].action = Action::stop;
    rulings.ranks[rank.rank].stop = as_known_to(rank, window, facts).stop;
  }
  if (known_.exhaustive && policy_.agreement == Agreement::vote && !window.complete()) return rulings;

  const std::optional<Stop> early_stop = count_evaluation(window, rulings);
  for (const RankWindow& rank : window.ranks) {
    // A program that stops for a bad window may do so at any point of it.
    if (!rank.closed && (known_.exhaustive || !rank.stopped())) continue;
    Ruling& ruling = rulings.ranks[rank.rank];
    decide(window, rank, as_known_to(rank, window, facts), rulings);
    if (!ruling.stop) ruling.stop = early_stop;
    ruling.stepped =
        rank.applied || (ruling.action == Action::apply && rank.end && step_is_invisible(policy_, rank, *start));
    if (policy_.spike && ruling.stepped && !ruling.overflow && rank.end)
      counters_[rank.rank].spikes.applied(rank.unclipped_norm(), *policy_.spike);
    // A loop that stops too soon leaves its window half done, which is for patience-exact alone to report.
    const bool is_half_done = rank.stopped() && !rank.applied && (!ruling.stop || !known_.exhaustive);
    if (is_half_done && ruling.action == Action::apply) ruling.action = Action::stop;
  }
  return rulings;
}

void Specification::compare_batches(const Window& window, const RankWindow& rank, Rulings& rulings) {
  std::int64_t& data_ended_in_epoch = counters_[rank.rank].data_ended_in_epoch;
  auto seen = rank.batches.begin();
  for (std::int64_t number = rulings.declared.first; number <= rulings.declared.last; ++number) {
    if (seen != rank.batches.end() && seen->number() == number) {
      ++seen;
      continue;
    }
    const auto ends_data = [&](const history::FaultFired& fault) {
      return fault.kind == FaultKind::rank_short && fault.batch == number;
    };
    // A gap is crossed in one step, however many batches the header declares.
    const std::int64_t end_of_gap =
        seen != rank.batches.end() && seen->number() > number ? seen->number() - 1 : rulings.declared.last;
    if (data_ended_in_epoch == calendar_->epoch_of(number)) {
      number = std::min(end_of_gap, calendar_->last_in_epoch_of(number));
      continue;
    }
    if (seen == rank.batches.end() && (!rank.end || rank.stopped())) break;
    if (std::ranges::any_of(rank.faults, ends_data)) {
      data_ended_in_epoch = calendar_->epoch_of(number);
    } else {
      if (!rulings.missing_batch) rulings.missing_batch = {rank.rank, window.index, number};
      number = end_of_gap;
    }
  }
  if (seen != rank.batches.end() && !rulings.stray_batch) rulings.stray_batch = window.at(rank, *seen);
}

bool Specification::accepts(const BatchRecord& batch, bool mixes_samples, Facts& facts) const {
  if (!known_.exhaustive) {
    facts.lost_to_memory = facts.lost_to_memory || batch.out_of_memory();
    facts.bad_gradient = facts.bad_gradient || batch.bad_gradient;
    return batch.contributed() && !batch.out_of_memory() && (!batch.bad_loss() || batch.gave_gradient);
  }
  bool lost = false;
  bool partly_summed = false;
  for (const Pass& pass : batch.passes) {
    const bool can_retry =
        policy_.oom == Oom::split && !mixes_samples && pass.forward.samples > 1 && !pass.bucket_had_left;
    lost = lost || (pass.out_of_memory && !can_retry);
    if (pass.bad_loss() && policy_.bad_loss != BadLoss::backward) {
      facts.dropped = facts.dropped || partly_summed || policy_.bad_loss == BadLoss::drop_window;
    }
    partly_summed = partly_summed || pass.ran_backward();
  }
  facts.lost_to_memory = facts.lost_to_memory || lost;
  return !lost && (!batch.bad_loss() || policy_.bad_loss == BadLoss::backward);
}

Specification::Facts Specification::gather(const RankWindow& rank, const DeclaredWindow& declared, bool mixes_samples,
                                           Ruling& ruling) {
  Counters& counters = counters_[rank.rank];
  Facts facts{
      .has_batches = !rank.batches.empty(),
      .lost_to_memory = rank.out_of_memory_in_update,
      .bad_gradient = known_.exhaustive ? rank.gradient && !rank.gradient->held.finite() : summed_bad_gradient(rank)};
  for (const BatchRecord& batch : rank.batches) {
    facts.bad_loss = facts.bad_loss || batch.bad_loss();
    ruling.accepted.push_back(accepts(batch, mixes_samples, facts));
    if (ruling.accepted.back()) {
      ++facts.accepted_batches;
      facts.accepted_units += batch.weighted_units();
    }
    if (!rank.repeats_batch) count_loss(batch, counters, facts);
  }
  if (calendar_ == nullptr) return facts;
  enter_epoch(counters, calendar_->epoch_of(declared.last));

  // Without a vote the gradient is reduced in the last backward pass, and a rank that has none cannot step.
  const bool ran_last_backward =
      facts.has_batches && rank.batches.back().number() == declared.last && ruling.accepted.back();
  const bool unreduced = policy_.agreement == Agreement::implicit && policy_.ranks > 1 && !ran_last_backward;
  facts.dropped = facts.dropped || facts.lost_to_memory || unreduced;
  return facts;
}

Specification::Facts Specification::as_known_to(const RankWindow& rank, const Window& window,
                                                const std::vector<Facts>& all) const {
  Facts known = all[rank.rank];
  for (const RankWindow& peer : window.ranks) {
    if (peer.rank == rank.rank) continue;
    const Facts& facts = all[peer.rank];
    known.accepted_batches += facts.accepted_batches;
    known.accepted_units += facts.accepted_units;
    if (policy_.agreement != Agreement::vote && known_.declares("agreement")) continue;
    known.has_batches |= facts.has_batches;
    known.bad_loss |= facts.bad_loss;
    known.lost_to_memory |= facts.lost_to_memory;
    known.dropped |= facts.dropped;
    known.bad_gradient |= facts.bad_gradient;
    if (!known.stop && facts.stop) known.stop = {fmt::format("on rank {}, {}", peer.rank, facts.stop->cause)};
    if (!known.stop && known_.exhaustive && peer.scale != rank.scale)
      known.stop = {"the vote showed different loss scales"};
  }
  return known;
}

void Specification::decide(const Window& window, const RankWindow& rank, const Facts& facts, Rulings& rulings) {
  Ruling& ruling = rulings.ranks[rank.rank];
  ruling.next_scale = rank.scale;
  if (!facts.has_batches) return;
  if (facts.stop) {
    ruling.action = Action::stop;
    ruling.stop = facts.stop;
    return;
  }
  ruling.divisor = policy_.normalise == Normalise::units ? facts.accepted_units
                   : policy_.normalise == Normalise::batches
                       ? facts.accepted_batches
                       : static_cast<double>(policy_.accumulation * policy_.ranks);
  // A program that drops a bad loss's gradient need not tell its scaler.
  ruling.judged = known_.exhaustive
                      ? rulings.declared.steps && !facts.dropped && facts.accepted_batches > 0 && ruling.divisor > 0
                      : rank.gradient || (facts.bad_gradient && (!facts.bad_loss || rank.scale_after != rank.scale));
  ruling.overflow = ruling.judged && facts.bad_gradient;
  ruling.backs_off = ruling.overflow && known_.can_back_off(rank.scale);
  judge_norm(rank, ruling);
  ruling.troubled = ruling.overflow || ruling.spike || facts.bad_loss || facts.lost_to_memory;
  const bool steps_on_bad = policy_.bad_grads == BadGrads::apply || policy_.bad_grads == BadGrads::zero;
  ruling.action = ruling.spike                                          ? Action::skip
                  : !known_.exhaustive                                  ? action_left_open(window, rank, rulings)
                  : !rulings.declared.steps                             ? Action::discard
                  : ruling.judged && (!ruling.overflow || steps_on_bad) ? Action::apply
                                                                        : Action::skip;
  if (!rank.repeats_batch) apply_stop_rules(rank, facts, ruling);
}

/// After trouble a program may skip a window or go on with what is sound in it. But a gradient that is not finite, or
/// that is zero because nothing was sound, must not move anything unless `bad_grads` says so.
Action Specification::action_left_open(const Window& window, const RankWindow& rank, const Rulings& rulings) const {
  if (window.troubled() || summed_bad_gradient(rank)) {
    if (!rank.applied) return Action::skip;
    const history::Summary& held = rank.gradient->held;
    // One that poisons the weights has followed `bad_grads: apply`, and state-finite tells of the harm.
    const bool is_nothing = (!held.finite() && !rank.poisoned_after) || (held.zero() && !is_zero_by_itself(rank));
    return is_nothing && policy_.bad_grads != BadGrads::zero ? Action::skip : Action::apply;
  }
  const auto is_followed = [&](const BatchRecord& batch) {
    return std::ranges::any_of(batch.passes, [&](const Pass& pass) {
      return pass.contribution && !pass.contribution->empty && profile_->follows(*pass.contribution);
    });
  };
  const bool is_due = window.quiet && !rulings.tail && !rank.ending && !rank.batches.empty() &&
                      rank.size() == profile_->usual_size && std::ranges::all_of(rank.batches, is_followed);
  return rank.gradient || is_due ? Action::apply : Action::discard;
}

}  // namespace misstep::checker

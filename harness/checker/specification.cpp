#include "harness/checker/specification.h"

#include <fmt/format.h>

#include <algorithm>
#include <cfloat>
#include <utility>

namespace misstep::checker {
namespace {

using Counts = PatiencePolicy::Counts;
using Reset = PatiencePolicy::Reset;

/// Whether an update that was due may have left every bit as it was.
bool step_is_invisible(const Policy& policy, const RankWindow& rank) {
  const history::Summary& gradient = rank.gradient->held;
  if (is_poisoned(rank.before) || gradient.zero()) return true;
  // What `bad_grads: zero` leaves of a gradient is not recorded, and may be nothing.
  if (!gradient.finite()) return policy.bad_grads == BadGrads::zero;
  if (rank.before.first_moment) return false;
  // A loop that skipped by mistake reports no multiplier, which must not excuse it.
  const double factor = rank.end->multiplier > 0 ? rank.end->multiplier * rank.end->clip : 1 / rank.scale();
  return rank.end->lr * factor * gradient.norm <= FLT_EPSILON * rank.before.weights.norm;
}

}  // namespace

Specification::Specification(const Scenario& scenario, const Calendar& calendar)
    : policy_(scenario.trainer),
      calendar_(calendar),
      counters_(policy_.ranks, {ScalerModel(policy_.scaler.value_or(ScalerPolicy{}))}) {}

Rulings Specification::rule(const Window& window, bool mixes_samples) {
  Rulings rulings{.declared = calendar_.window_from(next_batch_), .ranks = std::vector<Ruling>(window.ranks.size())};
  next_batch_ = rulings.declared.last + 1;

  const auto every = [&](std::int64_t period) { return (window.index + 1) % period == 0; };
  rulings.replica_check_due =
      policy_.replica_check && (every(*policy_.replica_check) || next_batch_ == calendar_.batches() ||
                                (policy_.checkpoint && every(policy_.checkpoint->every)));
  rulings.replicas_differ =
      window.complete() && std::ranges::any_of(window.ranks, [&](const RankWindow& rank) {
        const history::State& first = window.ranks[0].after();
        return rank.after().weights.digest != first.weights.digest || rank.after().scale != first.scale;
      });

  std::vector<Facts> facts;
  for (const RankWindow& rank : window.ranks) {
    facts.push_back(gather(rank, rulings.declared, mixes_samples, rulings.ranks[rank.rank]));
    if (!derailed_) compare_batches(window, rank, rulings);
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
  if (policy_.agreement == Agreement::vote && !window.complete()) return rulings;

  for (const RankWindow& rank : window.ranks) {
    if (!rank.end) continue;
    Ruling& ruling = rulings.ranks[rank.rank];
    decide(rank, as_known_to(rank, window, facts), rulings.declared, ruling);
    ruling.stepped = rank.applied() || (ruling.action == Action::apply && step_is_invisible(policy_, rank));
  }
  // A loop that stops too soon leaves its window half done, which is for patience-exact alone to report.
  for (const RankWindow& rank : window.ranks) {
    Ruling& ruling = rulings.ranks[rank.rank];
    if (rank.stopped() && !ruling.stop && !rank.applied() && ruling.action == Action::apply)
      ruling.action = Action::stop;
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
    if (data_ended_in_epoch == calendar_.epoch_of(number)) {
      number = std::min(end_of_gap, calendar_.last_in_epoch_of(number));
      continue;
    }
    if (seen == rank.batches.end() && (!rank.end || rank.stopped())) break;
    if (std::ranges::any_of(rank.faults, ends_data)) {
      data_ended_in_epoch = calendar_.epoch_of(number);
    } else {
      if (!rulings.missing_batch) rulings.missing_batch = {rank.rank, window.index, number};
      number = end_of_gap;
    }
  }
  if (seen != rank.batches.end() && !rulings.stray_batch) rulings.stray_batch = window.at(rank, *seen);
}

void Specification::enter_epoch(Counters& counters, std::int64_t batch) const {
  const bool is_new = std::exchange(counters.patience_epoch, calendar_.epoch_of(batch)) != calendar_.epoch_of(batch);
  if (is_new && policy_.patience && policy_.patience->reset == Reset::epoch) counters.patience = 0;
}

Specification::Facts Specification::gather(const RankWindow& rank, const DeclaredWindow& declared, bool mixes_samples,
                                           Ruling& ruling) {
  Counters& counters = counters_[rank.rank];
  Facts facts{.has_batches = !rank.batches.empty(),
              .lost_to_memory = rank.out_of_memory_in_update,
              .bad_gradient = rank.gradient && !rank.gradient->held.finite()};
  for (const BatchRecord& batch : rank.batches) {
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
    facts.bad_loss = facts.bad_loss || batch.bad_loss();
    ruling.accepted.push_back(!lost && (!batch.bad_loss() || policy_.bad_loss == BadLoss::backward));
    if (ruling.accepted.back()) {
      ++facts.accepted_batches;
      facts.accepted_units += static_cast<double>(batch.batch.units);
    }

    enter_epoch(counters, batch.number());
    if (!policy_.patience || policy_.patience->counts != Counts::loss) continue;
    if (!batch.bad_loss()) {
      if (batch.has_loss() && policy_.patience->reset == Reset::clean) counters.patience = 0;
    } else if (++counters.patience > policy_.patience->limit && !facts.stop) {
      facts.stop = {fmt::format("non-finite loss number {} exceeds the patience of {}", counters.patience,
                                policy_.patience->limit),
                    batch.number()};
    }
  }
  enter_epoch(counters, declared.last);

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
    if (policy_.agreement != Agreement::vote) continue;
    known.has_batches |= facts.has_batches;
    known.bad_loss |= facts.bad_loss;
    known.lost_to_memory |= facts.lost_to_memory;
    known.dropped |= facts.dropped;
    known.bad_gradient |= facts.bad_gradient;
    if (!known.stop && facts.stop) known.stop = {fmt::format("on rank {}, {}", peer.rank, facts.stop->cause)};
    if (!known.stop && peer.scale() != rank.scale()) known.stop = {"the vote showed different loss scales"};
  }
  return known;
}

void Specification::decide(const RankWindow& rank, const Facts& facts, const DeclaredWindow& declared, Ruling& ruling) {
  ruling.next_scale = rank.scale();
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
  ruling.judged = declared.steps && !facts.dropped && facts.accepted_batches > 0 && ruling.divisor > 0;
  ruling.overflow = ruling.judged && facts.bad_gradient;
  ruling.backs_off = ruling.overflow && can_back_off(policy_, rank.scale());
  ruling.troubled = ruling.overflow || facts.bad_loss || facts.lost_to_memory;
  const bool steps_on_bad = policy_.bad_grads == BadGrads::apply || policy_.bad_grads == BadGrads::zero;
  ruling.action = !declared.steps                                       ? Action::discard
                  : ruling.judged && (!ruling.overflow || steps_on_bad) ? Action::apply
                                                                        : Action::skip;
  apply_stop_rules(rank, facts, ruling);
}

void Specification::apply_stop_rules(const RankWindow& rank, const Facts& facts, Ruling& ruling) {
  Counters& counters = counters_[rank.rank];
  const double scale = rank.scale();
  if (has_scaler(policy_) && ruling.judged) {
    const auto next = ruling.overflow ? counters.scaler.after_overflow(scale) : counters.scaler.after_clean(scale);
    ruling.next_scale = next.value_or(scale);
    if (!next) ruling.stop = {fmt::format("the scale of {:g} cannot back off below its minimum", scale)};
  }
  if (const auto& watch = policy_.scale_watch; watch && has_scaler(policy_)) {
    counters.windows_outside_band = scale >= watch->low && scale <= watch->high ? 0 : counters.windows_outside_band + 1;
    ruling.troubled = ruling.troubled || counters.windows_outside_band > 0;
    if (counters.windows_outside_band > watch->limit) {
      ruling.stop = {fmt::format("the scale was outside its band for {} windows, and the limit is {}",
                                 counters.windows_outside_band, watch->limit)};
    }
  }
  if (const auto& patience = policy_.patience; patience && patience->counts == Counts::window) {
    if (facts.bad_loss || facts.lost_to_memory || (ruling.overflow && !ruling.backs_off)) {
      if (++counters.patience > patience->limit) {
        ruling.stop = {
            fmt::format("bad window number {} exceeds the patience of {}", counters.patience, patience->limit)};
      }
    } else if (!ruling.overflow && patience->reset == Reset::clean) {
      counters.patience = 0;
    }
  }
  if (ruling.overflow && policy_.bad_grads == BadGrads::stop) ruling.stop = {"its gradient was not finite"};
}

}  // namespace misstep::checker

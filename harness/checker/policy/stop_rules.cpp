// The part of the specification that says when a run must stop, what counts toward that, and how its loss scale must
// move.

#include <fmt/format.h>

#include <utility>

#include "harness/checker/policy/specification.h"
#include "harness/support/text.h"

namespace misstep::checker {

using Counts = PatiencePolicy::Counts;
using Reset = PatiencePolicy::Reset;

void Specification::enter_epoch(Counters& counters, std::int64_t epoch) const {
  const bool is_new = std::exchange(counters.patience_epoch, epoch) != epoch;
  if (is_new && policy_.patience && policy_.patience->reset == Reset::epoch) counters.patience = 0;
}

void Specification::count_loss(const BatchRecord& batch, Counters& counters, Facts& facts) const {
  enter_epoch(counters, calendar_ != nullptr ? calendar_->epoch_of(batch.number()) : batch.batch.epoch.value_or(0));
  if (!policy_.patience || policy_.patience->counts != Counts::loss) return;
  if (!batch.bad_loss()) {
    if (batch.has_loss() && policy_.patience->reset == Reset::clean) counters.patience = 0;
  } else if (++counters.patience > policy_.patience->limit && !facts.stop) {
    facts.stop = {
        fmt::format("non-finite loss number {} exceeds the patience of {}", counters.patience, policy_.patience->limit),
        batch.number()};
  }
}

void Specification::judge_norm(const RankWindow& rank, Ruling& ruling) {
  // The loop's norm and the probe's are summed in other orders, so this near the limit either answer is right.
  constexpr double kNormRounding = 1e-4;
  if (!policy_.spike || !ruling.judged || ruling.overflow || !rank.end) return;
  ruling.spike_norm = counters_[rank.rank].spikes.limit(*policy_.spike);
  ruling.spike = ruling.spike_norm &&
                 rank.unclipped_norm() > *ruling.spike_norm * (rank.applied ? 1 + kNormRounding : 1 - kNormRounding);
}

std::optional<Stop> Specification::count_evaluation(const Window& window, Rulings& rulings) {
  double sum = 0;
  double units = 0;
  for (const RankWindow& rank : window.ranks) {
    if (!rank.metric) return std::nullopt;
    const auto own = static_cast<double>(rank.metric->units.value_or(1));
    sum += rank.metric->value * own;
    units += own;
  }
  const EarlyStopPolicy rule = policy_.early_stop.value_or(EarlyStopPolicy{});
  rulings.validation_loss = static_cast<float>(sum / units);
  rulings.is_best = early_stop_.evaluated(*rulings.validation_loss, rule.min_delta);
  if (!policy_.early_stop || rulings.is_best || early_stop_.waited() < rule.patience) return std::nullopt;
  return Stop{fmt::format("{} in a row had no better validation loss, and the patience is {}",
                          counted(early_stop_.waited(), "evaluation"), rule.patience)};
}

bool Specification::counts_toward_patience(const RankWindow& rank, const Facts& facts, const Ruling& ruling) {
  const bool is_bad = facts.bad_loss || facts.lost_to_memory || ruling.spike;
  if (!known_.scenario.program.protect) return is_bad || (ruling.overflow && !ruling.backs_off);
  // `protect` counts skips, and an infinite loss whose gradient is finite makes none.
  BackoffAllowance& backoffs = counters_[rank.rank].backoffs;
  if (rank.applied) backoffs.applied();
  return !rank.applied && (is_bad || (ruling.overflow && !(known_.scaled && backoffs.spend())));
}

void Specification::apply_stop_rules(const RankWindow& rank, const Facts& facts, Ruling& ruling) {
  Counters& counters = counters_[rank.rank];
  const double scale = rank.scale;
  if (known_.models_scaler() && ruling.judged) {
    const auto next = ruling.overflow ? counters.scaler.after_overflow(scale) : counters.scaler.after_clean(scale);
    ruling.next_scale = next.value_or(scale);
    if (!next) ruling.stop = {fmt::format("the scale of {:g} cannot back off below its minimum", scale)};
  }
  if (const auto& watch = policy_.scale_watch; watch && known_.scaled) {
    counters.windows_outside_band = scale >= watch->low && scale <= watch->high ? 0 : counters.windows_outside_band + 1;
    ruling.troubled = ruling.troubled || counters.windows_outside_band > 0;
    if (counters.windows_outside_band > watch->limit) {
      ruling.stop = {fmt::format("the scale was outside its band for {} windows, and the limit is {}",
                                 counters.windows_outside_band, watch->limit)};
    }
  }
  if (const auto& patience = policy_.patience; patience && patience->counts == Counts::window) {
    if (counts_toward_patience(rank, facts, ruling)) {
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

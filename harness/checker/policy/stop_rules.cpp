// The part of the specification that says when a run must stop, and how its loss scale must move.

#include <fmt/format.h>

#include <utility>

#include "harness/checker/policy/specification.h"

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

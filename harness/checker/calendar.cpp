#include "harness/checker/calendar.h"

namespace misstep::checker {
namespace {

std::int64_t divide_up(std::int64_t total, std::int64_t part) { return total / part + (total % part != 0 ? 1 : 0); }

}  // namespace

Calendar::Calendar(const Scenario& scenario)
    : tail_(scenario.trainer.tail),
      accumulation_(scenario.trainer.accumulation),
      per_epoch_(divide_up(scenario.workload.samples / scenario.trainer.ranks, scenario.workload.batch_size)),
      batches_(per_epoch_ * scenario.workload.epochs) {}

bool Calendar::steps_after(std::int64_t batch) const {
  const std::int64_t count = (tail_ == Tail::span ? batch : batch % per_epoch_) + 1;
  return count % accumulation_ == 0 || (tail_ == Tail::step && count == per_epoch_);
}

DeclaredWindow Calendar::window_from(std::int64_t first) const {
  for (std::int64_t batch = first; batch < batches_; ++batch) {
    if (steps_after(batch)) return {first, batch, true};
    if (tail_ == Tail::drop && epoch_of(batch + 1) != epoch_of(batch)) return {first, batch, false};
  }
  return {first, batches_ - 1, false};
}

std::int64_t Calendar::updates() const {
  if (tail_ == Tail::span) return batches_ / accumulation_;
  return batches_ / per_epoch_ *
         (tail_ == Tail::step ? divide_up(per_epoch_, accumulation_) : per_epoch_ / accumulation_);
}

}  // namespace misstep::checker

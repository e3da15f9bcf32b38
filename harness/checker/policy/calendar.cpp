#include "harness/checker/policy/calendar.h"

namespace misstep::checker {
namespace {

std::int64_t divide_up(std::int64_t total, std::int64_t part) { return total / part + (total % part != 0 ? 1 : 0); }

}  // namespace

Calendar::Calendar(const Scenario& scenario)
    : tail_(scenario.trainer.tail),
      accumulation_(scenario.trainer.accumulation),
      per_epoch_(divide_up(scenario.workload.samples / scenario.trainer.ranks, scenario.workload.batch_size)),
      batches_(per_epoch_ * scenario.workload.epochs) {}

// It takes no loop over the batches, because a history's header may declare a window of any length.
DeclaredWindow Calendar::window_from(std::int64_t first) const {
  const DeclaredWindow never_steps{first, batches_ - 1, false};
  const auto steps_after = [&](std::int64_t last) {
    return last < batches_ ? DeclaredWindow{first, last, true} : never_steps;
  };
  if (first >= batches_) return never_steps;
  const std::int64_t count = tail_ == Tail::span ? first : first % per_epoch_;
  const std::int64_t last = first + accumulation_ - 1 - count % accumulation_;
  const std::int64_t end_of_epoch = last_in_epoch_of(first);
  if (tail_ == Tail::span || last <= end_of_epoch) return steps_after(last);
  if (tail_ != Tail::leak) return {first, end_of_epoch, tail_ == Tail::step};
  return accumulation_ <= per_epoch_ ? steps_after(end_of_epoch + accumulation_) : never_steps;
}

std::int64_t Calendar::updates() const {
  if (tail_ == Tail::span) return batches_ / accumulation_;
  return batches_ / per_epoch_ *
         (tail_ == Tail::step ? divide_up(per_epoch_, accumulation_) : per_epoch_ / accumulation_);
}

}  // namespace misstep::checker

#include <fmt/format.h>

#include <algorithm>

#include "harness/checker/script/rules.h"

namespace misstep::checker::script {
namespace {

std::string describe_stop(const Case& c) {
  std::int64_t bad_losses = 0;
  for (const RankTrace& rank : c.run.trace.ranks)
    bad_losses = std::max<std::int64_t>(bad_losses, std::ranges::count_if(rank.batches, &BatchTrace::bad_loss));
  const std::int64_t batches = c.run.trace.batches() - *c.run.trace.first_fault;
  return bad_losses > 1                           ? fmt::format("stops at non-finite loss number {}", bad_losses)
         : batches > c.run.main()->usual_size + 1 ? fmt::format("stops after {} batches", batches)
                                                  : "stops at once";
}

std::string describe_window(const Case& c) {
  const Course& course = *c.run.main();
  const Location where = c.run.at_culprit(0, *c.run.trace.first_fault, *c.run.trace.first_fault);
  const BatchTrace& batch = c.run.trace.ranks[*where.rank].batches[*where.batch];
  const Span* span = course.span_of(*where.batch);
  if (span == nullptr) return "goes on";
  // With several optimizers, the one whose gradient was struck.
  for (const Course& other : c.run.courses) {
    const Span* own = other.rank == 0 ? other.span_of(*where.batch) : nullptr;
    if (own != nullptr && span->applied() && !own->applied()) span = own;
  }
  const bool dropped = !batch.gave_gradient || (batch.bad_gradient && span->content.measured);
  std::string text = span->applied()                ? (span->content.repaired ? "clears the bad values and steps"
                                                       : dropped              ? "drops the batch"
                                                                              : "applies the window")
                     : dropped && span->size() == 1 ? "drops the batch"
                                                    : "skips the window";
  if (span->update != nullptr && span->update->end && span->update->end->state.scale < course.scale_of(*span)) {
    text += span->update->end->state.scale * 2 == course.scale_of(*span) ? ", halves the scale" : ", lowers the scale";
  }
  if (const auto schedule = schedule_over_skip(c))
    text += schedule->first ? ", advances the schedule" : ", holds the schedule";
  return text;
}

}  // namespace

std::string describe_reaction(const Case& c) {
  if (c.references.resumed != nullptr) return "resumes";
  if (!c.run.trace.first_fault || c.run.main() == nullptr) return "";
  const bool poisoned =
      std::ranges::any_of(c.run.courses, [](const Course& course) { return poisoning(course) != nullptr; });
  const std::string harm = poisoned && !c.run.trace.fired(FaultKind::grad_overflow) ? "poisons the weights, then " : "";
  switch (c.outcome) {
    case Outcome::stopped:
      return harm + describe_stop(c);
    case Outcome::out_of_memory:
      return "ends with that error";
    case Outcome::deadlock:
      return "hangs";
    case Outcome::crashed:
      return harm + "crashes";
    case Outcome::timeout:
      return "times out";
    default:
      return !harm.empty()             ? "poisons the weights, and goes on"
             : c.under_endless_fault() ? "does not stop"
                                       : describe_window(c);
  }
}

}  // namespace misstep::checker::script

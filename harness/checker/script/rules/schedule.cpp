// schedule-follows-updates, from the rates that the updates read. No scheduler is asked, so one by hand counts too.

#include <fmt/format.h>

#include <algorithm>
#include <utility>

#include "harness/checker/script/rules.h"

namespace misstep::checker::script {
namespace {

constexpr std::string_view kSchedule = "schedule-follows-updates";
constexpr Cause kEveryBatch{kSchedule, "every-batch", "step the scheduler where the optimizer steps"};
constexpr Cause kAdvances{
    kSchedule, "advances-on-skip",
    "step the scheduler only if the update was applied; under a GradScaler, only if the scale did not fall"};
constexpr Cause kSchedulePolicy{kSchedule, "not-as-declared",
                                "change the loop, or what `trainer` declares of the schedule"};

/// The rate that a window used, or would have.
std::optional<double> rate_of(const Span* span) {
  return span != nullptr && span->update != nullptr && span->update->end ? std::optional(span->update->end->lr)
                                                                         : std::nullopt;
}

/// A dropped tail has no step, and so no rate.
const Span* following(const Course& course, const Span& span) {
  const auto next = std::find_if(course.spans.begin() + span.index + 1, course.spans.end(), [&](const Span& later) {
    return later.update != nullptr || later.size() == course.usual_size;
  });
  return next != course.spans.end() ? &*next : nullptr;
}

}  // namespace

std::optional<std::pair<bool, const Span*>> schedule_over_skip(const Case& c) {
  const Course& course = *c.run.main();
  const Course* clean = c.clean.main();
  if (clean == nullptr || pace_of_schedule(*clean) != Pace::update) return std::nullopt;
  std::optional<std::pair<bool, const Span*>> seen;
  for (const Span& span : course.spans) {
    const Span* next = following(course, span);
    if (span.applied() || span.quiet || next == nullptr || !rate_of(next) || c.is_echo(next->last)) continue;
    const bool is_first = span.index == 0 || course.spans[span.index - 1].applied();
    const Span* twin = c.run.trace.before_faults(span.first - 1) ? clean->span_of(span.last) : nullptr;
    const auto own = rate_of(&span) ? rate_of(&span) : is_first ? rate_of(twin) : std::nullopt;
    if (!own) continue;
    if (*rate_of(next) != *own) return std::pair(true, &span);
    // An unchanged rate shows that the schedule held only if it would have moved.
    const Span* after_twin = twin != nullptr ? following(*clean, *twin) : nullptr;
    if (rate_of(after_twin) && rate_of(after_twin) != rate_of(twin)) seen = std::pair(false, &span);
  }
  return seen;
}

void check_schedule(const Case& c) {
  const Course& course = *c.run.main();
  const Course& clean = c.clean.main() != nullptr ? *c.clean.main() : course;
  const auto applied = std::ranges::find_if(clean.spans, &Span::applied);
  if (applied == clean.spans.end()) return;
  c.verdicts.exercised(kSchedule);
  const std::string source = clean.trace->batches.back().batch.scheduled_at.value_or(applied->source());
  const Pace pace = pace_of_schedule(clean);
  const Location start = c.run.at(0, applied->last);
  if (pace == Pace::batch) {
    c.report(c.declares("schedule") ? Severity::error : Severity::warning, kEveryBatch, start, source,
             fmt::format("the learning rate moves at every batch, {} times for each update", clean.usual_size));
  } else if (pace == Pace::update && c.declares("schedule")) {
    const SchedulePolicy& declared = c.policy().schedule;
    const bool constant = c.declares("schedule.name") && declared.name == SchedulePolicy::Name::constant;
    if (constant || declared.every == SchedulePolicy::Every::epoch) {
      c.error(kSchedulePolicy, start, source,
              "the learning rate moves at every update, which the declared schedule does not");
    }
  }

  const auto over_skip = schedule_over_skip(c);
  if (!over_skip) return;
  const auto [advances, span] = *over_skip;
  const bool declared = c.declares("on_skip.schedule");
  const bool may_advance = declared && c.policy().on_skip.schedule == OnSkipPolicy::Schedule::advance;
  if (advances == may_advance) return;
  c.report(declared ? Severity::error : Severity::warning, advances ? kAdvances : kSchedulePolicy,
           c.run.at_culprit(0, span->first, span->last), source,
           advances
               ? fmt::format(
                     "the schedule advances on a skip: window {} was not applied, and the next has a new learning rate",
                     span->index)
               : fmt::format("the schedule held over the skipped window {}, and `advance` is declared", span->index));
}

}  // namespace misstep::checker::script

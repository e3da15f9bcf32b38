// nan-only-when-injected, in the batches before the first fault. What comes after one is for `recovers` to judge.

#include <fmt/format.h>

#include <algorithm>

#include "harness/checker/script/rules.h"

namespace misstep::checker::script {
namespace {

constexpr std::string_view kOnlyInjected = "nan-only-when-injected";
constexpr std::string_view kGuard = "guard the operation that made it, or compute that part in fp32";
constexpr Cause kBadLoss{kOnlyInjected, "loss", kGuard};
constexpr Cause kBadGradient{kOnlyInjected, "gradient", kGuard};
/// More back-offs than this take any usual scale below 1.
constexpr std::int64_t kMostBackOffs = 24;

struct Aftermath {
  bool applied_later = false;
  std::int64_t windows = 0;
  std::int64_t lost_windows = 0;
};

Aftermath aftermath_of(const Case& c, const Course& course, std::int64_t batch) {
  Aftermath after;
  for (const Span& span : course.spans) {
    if (span.last < batch || !c.run.trace.before_faults(span.last)) continue;
    after.applied_later = after.applied_later || (span.applied() && span.first > batch);
    ++after.windows;
    after.lost_windows += span.applied() ? 0 : 1;
  }
  return after;
}

/// False if the batch is excused.
bool report_batch(const Case& c, const Course& course, const BatchTrace& batch) {
  const std::int64_t number = batch.batch.batch;
  const Aftermath after = aftermath_of(c, course, number);
  const bool in_forward = batch.bad_loss() || (batch.nonfinite && batch.nonfinite->phase == Phase::forward);
  const bool scaled = batch.batch.scale > 1 ||
                      (batch.batch.scale == 1 && precision_of(c.clean.trace) == Precision::fp16 && !c.harmed_after);
  if (!in_forward && batch.bad_gradient && scaled && (after.applied_later || after.windows <= kMostBackOffs))
    return false;

  const Span* span = course.span_of(number);
  const bool entered =
      span != nullptr && span->applied() && std::ranges::any_of(span->content.shares, [&](const Share& share) {
        return share.rank == course.rank && course.lane->steps[share.step].batch == number;
      });
  const bool poisons = c.harmed_after && c.run.trace.before_faults(*c.harmed_after);
  const bool ends_the_run = c.outcome != Outcome::completed && !c.run.trace.first_fault;
  const bool stalls = after.windows >= 3 && after.lost_windows * 2 > after.windows;
  const std::string fate =
      poisons        ? "it reached the weights"
      : ends_the_run ? "the run did not survive it"
      : stalls       ? fmt::format("{} of the {} windows from there on were lost", after.lost_windows, after.windows)
      : entered      ? "its batch was applied"
                     : "the script skipped it";
  const auto& first = batch.nonfinite;
  const std::string origin = first && first->op
                                 ? fmt::format(", first in {}{}", *first->op,
                                               first->module && first->module != "loss" ? " of " + *first->module : "")
                                 : "";
  c.report(poisons || ends_the_run || stalls || entered ? Severity::error : Severity::warning,
           in_forward ? kBadLoss : kBadGradient, c.run.at(course.rank, number),
           first && first->source ? *first->source : course.loss_source(number),
           fmt::format("batch {}'s {} turned non-finite by itself{}{}, and {}", number,
                       in_forward ? "loss" : "gradient", in_forward ? "" : " under a finite loss", origin, fate));
  return true;
}

}  // namespace

void check_origin(const Case& c) {
  // The batches of all ranks, in order, so that the first cause is the one that is reported.
  bool backing_off = false;
  for (std::int64_t number = 0; c.run.trace.before_faults(number) && !c.is_echo(number); ++number) {
    bool any = false;
    for (const Course& course : c.run.courses) {
      const BatchTrace* batch = course.lane_number == c.run.main()->lane_number ? course.trace->find(number) : nullptr;
      any = any || batch != nullptr;
      if (batch == nullptr || !batch->bad()) continue;
      if (report_batch(c, course, *batch)) return;
      backing_off = !aftermath_of(c, course, number).applied_later;
    }
    if (!any) break;
  }
  if (!backing_off && c.run.trace.before_faults(0)) c.verdicts.exercised(kOnlyInjected);
}

}  // namespace misstep::checker::script

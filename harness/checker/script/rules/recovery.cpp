// recovers: after a passing fault, clean windows are applied again.

#include <fmt/format.h>

#include <algorithm>

#include "harness/checker/script/rules.h"

namespace misstep::checker::script {
namespace {

constexpr std::string_view kRecovers = "recovers";
constexpr Cause kCrash{
    kRecovers, "crash",
    "make the path that skips leave the scaler, the optimizer and the model as the next batch expects them"};
constexpr Cause kStale{kRecovers, "stale-gradient", "clear the gradient on the path that skips, too"};
constexpr Cause kStaysBad{
    kRecovers, "never-again",
    "reset whatever carries over from batch to batch, such as a hidden state, when a batch is bad"};

void check_crash(const Case& c) {
  const Trace& trace = c.run.trace;
  const bool killed = trace.fired(FaultKind::rank_kill) || trace.fired(FaultKind::restart);
  const std::int64_t batch = std::ssize(trace.ranks[trace.end.rank].batches) - 1;
  if (c.outcome != Outcome::crashed || killed || c.under_endless_fault() || c.is_echo(batch)) return;
  const std::int64_t fault = std::min(*trace.last_fault, batch);
  c.error(kCrash, c.run.at(trace.end.rank, batch), trace.ranks[trace.end.rank].end.source.value_or(""),
          fmt::format("the script crashed after the fault in batch {}: {}", fault, trace.end.reason));
}

/// A whole window's worth of sound batches, thrown away with a bad gradient from before them.
bool check_stale(const Case& c, const Course& course, const Span& span) {
  const std::int64_t first = span.last - std::min(course.usual_size, span.size()) + 1;
  if (span.applied() || c.run.trace.troubled(first, span.last)) return false;
  const auto step = std::ranges::lower_bound(course.lane->steps, first, {}, &Step::batch);
  const auto* pass = step != course.lane->steps.end() ? std::get_if<history::Backward>(&step->what) : nullptr;
  if (pass == nullptr || pass->before.finite() || (span.update == nullptr && span.size() < course.usual_size))
    return false;
  // In a window that a leaking tail has made long, the bad batch is the window's own.
  const Course* clean = c.clean.find(course.lane_number, course.rank);
  const Span* usual = clean != nullptr ? clean->span_of(span.last) : nullptr;
  if (usual != nullptr && usual != &span && c.run.trace.troubled(usual->first, span.last)) return false;
  if (!c.run.trace.troubled(0, first - 1) || (usual == &span && course.crosses_epochs(span.first, span.last)))
    return false;
  c.error(kStale, c.run.at(course.rank, span.last), span.update != nullptr ? span.source() : pass->source.value_or(""),
          fmt::format("the clean batches up to {} were thrown away: their window began with a non-finite gradient left "
                      "over from an earlier one",
                      span.last));
  return true;
}

void check_windows(const Case& c, const Course& course) {
  const std::int64_t fault = *c.run.trace.last_fault;
  bool explained = false;
  for (const Span& span : course.spans) {
    if (span.last <= *c.run.trace.first_fault || c.is_echo(span.last + 1)) continue;
    explained = check_stale(c, course, span) || explained;
    if (span.applied() && span.first > fault) {
      c.verdicts.exercised(kRecovers);
      explained = true;
    }
  }
  const std::int64_t last = std::ssize(course.trace->batches) - 1;
  const Course* clean = c.clean.find(course.lane_number, course.rank);
  if (explained || c.harmed_after || clean == nullptr) return;
  const auto due = std::ranges::count_if(
      clean->spans, [&](const Span& span) { return span.applied() && span.first > fault && span.last <= last; });
  const BatchTrace* end = course.trace->find(last);
  const Span* latest = course.spans.empty() ? nullptr : &course.spans.back();
  const bool backing_off = latest != nullptr && course.scale_of(*latest) != 1 && !end->bad_loss() &&
                           c.run.trace.troubled(latest->first, last);
  if (due < 3 || backing_off) return;
  c.error(kStaysBad, c.run.at(course.rank, fault + 1), course.loss_source(fault + 1),
          fmt::format("nothing was applied in the {} batches after the fault in batch {} had passed{}", last - fault,
                      fault, end->bad() ? ": they all turned non-finite too" : ""));
}

}  // namespace

void check_recovery(const Case& c) {
  if (!c.run.trace.last_fault) return;
  check_crash(c);
  for (const Course& course : c.run.courses) check_windows(c, course);
}

}  // namespace misstep::checker::script

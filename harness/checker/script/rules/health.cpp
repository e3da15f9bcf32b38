// state-finite and skip-is-noop: what a bad window did to the state.

#include <fmt/format.h>

#include <algorithm>
#include <cmath>

#include "harness/checker/script/rules.h"
#include "harness/support/text.h"

namespace misstep::checker::script {
namespace {

constexpr std::string_view kFinite = "state-finite";
constexpr std::string_view kNoop = "skip-is-noop";
constexpr Cause kPoisoned{
    kFinite, "weights",
    "test the gradient before every step, in every precision, and if it is not finite clear it and do not step"};
constexpr Cause kBadStep{kFinite, "update",
                         "keep the weights and the optimizer's state in fp32; an epsilon of 1e-8 is zero in fp16"};
constexpr Cause kBuffers{
    kFinite, "buffers",
    "copy the buffers before the forward pass, and put them back when its loss or its gradient is not finite"};
constexpr Cause kInfiniteScale{kFinite, "scale", "bound the scale's growth"};
constexpr Cause kSkipMoves{
    kNoop, "state",
    "do not call the optimizer: with a zero gradient, momentum and weight decay still move the weights"};
constexpr Cause kBadGradsPolicy{kNoop, "not-as-declared", "change the loop, or `bad_grads`"};

void check_state(const Case& c, const Course& course) {
  if (std::ranges::any_of(course.spans, [](const Span& span) { return span.update != nullptr; }))
    c.verdicts.exercised(kFinite);
  if (const Span* span = poisoning(course); span != nullptr && !c.is_echo(span->last)) {
    const history::State& state = span->update->end->state;
    const bool in_weights = state.weights.nonfinite > course.lane->start.state.weights.nonfinite;
    const std::string harm = fmt::format(
        "{} in the {}", counted(in_weights ? state.weights.nonfinite : state.optimizer.nonfinite, "non-finite value"),
        in_weights ? "weights" : "optimizer's state");
    const Location where = c.run.at_culprit(course.rank, span->first, span->last);
    if (!span->update->gradient.held.finite() || span->content.repaired) {
      c.error(kPoisoned, where, span->source(),
              fmt::format("the weights are poisoned: window {}'s gradient was not finite, and its step left {}",
                          span->index, harm));
    } else if (!c.run.trace.fired(FaultKind::grad_overflow)) {
      c.error(kBadStep, where, span->source(),
              fmt::format("window {}'s gradient was finite, and its step left {}", span->index, harm));
    }
  }
  if (const Span* span = lasting_from(
          course, [](const history::State& state) -> std::int64_t { return std::isfinite(state.scale) ? 0 : 1; })) {
    c.error(kInfiniteScale, c.run.at(course.rank, span->last), span->source(),
            fmt::format("the loss scale became infinite after window {}", span->index));
  }

  const Span* span = lasting_from(course, [](const history::State& state) { return state.buffers.nonfinite; });
  // A loop that stops there and then does nothing with them.
  if (span == nullptr || c.is_echo(span->last + 1) ||
      (c.outcome != Outcome::completed && span->index + 1 >= std::ssize(course.spans)))
    return;
  const Location where = c.run.at_culprit(
      course.rank, c.run.trace.first_fault ? std::min(*c.run.trace.first_fault, span->first) : span->first, span->last);
  c.error(
      kBuffers, where, c.run.trace.ranks[*where.rank].batches[*where.batch].forward.source.value_or(""),
      fmt::format(
          "batch {}'s forward pass left {} in the buffers, such as BatchNorm's running statistics, and they stay there",
          *where.batch, counted(span->update->end->state.buffers.nonfinite, "non-finite value")));
}

void check_skips(const Case& c, const Course& course) {
  const auto declared = [&](BadGrads policy) { return c.declares("bad_grads") && c.policy().bad_grads == policy; };
  for (const Span& span : course.spans) {
    if (c.is_echo(span.last + 1) || !c.run.trace.troubled(span.first, span.last)) continue;
    const Location where = c.run.at_culprit(course.rank, span.first, span.last);
    const bool bad = span.update != nullptr && !span.update->gradient.held.finite();
    if (!span.applied()) {
      c.verdicts.exercised(kNoop);
      if (bad && course.scale_of(span) == 1 && (declared(BadGrads::apply) || declared(BadGrads::zero))) {
        c.error(kBadGradsPolicy, where, span.source(),
                fmt::format("window {} was skipped, and `bad_grads: {}` is declared", span.index,
                            name_of(c.policy().bad_grads)));
      }
      continue;
    }
    const bool moved = span.update->end->state.weights.digest != span.update->before.weights.digest;
    if (declared(BadGrads::zero)) continue;
    // Under a square root, say, an infinite loss has a gradient of zero, which the loop merely follows.
    const BatchTrace& culprit = c.run.trace.ranks[*where.rank].batches[*where.batch];
    const bool zero_by_itself =
        culprit.ran_backward && !culprit.gave_gradient && culprit.loss && std::isinf(culprit.loss->value);
    if (bad || (span.update->gradient.held.zero() && !zero_by_itself)) {
      c.error(
          kSkipMoves, where, span.source(),
          fmt::format("window {} had to be skipped, and the optimizer was called with {} gradient, which changed {}",
                      span.index, bad ? "its non-finite" : "a zero", moved ? "the weights" : "its state"));
    } else if (span.content.repaired && declared(BadGrads::skip)) {
      c.error(kBadGradsPolicy, where, span.source(),
              fmt::format("window {} was applied with its bad values cleared, and `bad_grads: skip` is declared",
                          span.index));
    }
  }
}

}  // namespace

void check_health(const Case& c) {
  for (const Course& course : c.run.courses) {
    check_state(c, course);
    check_skips(c, course);
  }
}

}  // namespace misstep::checker::script

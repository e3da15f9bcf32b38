// batch-used-once: no gradient enters two updates, and none is lost from the middle of a window.

#include <fmt/format.h>

#include <algorithm>
#include <set>

#include "harness/checker/script/rules.h"

namespace misstep::checker::script {
namespace {

constexpr std::string_view kUsedOnce = "batch-used-once";
constexpr Cause kTwice{kUsedOnce, "used-twice", "clear the gradient after every step, on every path"};
constexpr Cause kLost{kUsedOnce, "lost",
                      "clear the gradient once for each window, after its step, and not before each batch"};
constexpr Cause kBadLossPolicy{kUsedOnce, "bad-loss-not-as-declared", "change the loop, or `bad_loss`"};

/// Ranks that a fault has put out of step mix up their windows, which the rules on ranks report.
bool may_be_out_of_step(const Case& c, const Span& span) {
  const auto differs = [&](const RankTrace& rank) { return rank.collectives != c.run.trace.ranks[0].collectives; };
  return !c.run.trace.before_faults(span.last) && std::ranges::any_of(c.run.trace.ranks, differs);
}

void check_twice(const Case& c, const Course& course) {
  std::map<std::size_t, const Span*> used_in;
  for (const Span& span : course.spans) {
    if (!span.applied() || c.is_echo(span.last + 1) || span.content.broken_at || may_be_out_of_step(c, span)) continue;
    if (span.content.measured) c.verdicts.exercised(kUsedOnce);
    for (const Share& share : span.content.shares) {
      if (share.rank != course.rank) continue;
      const auto [entry, is_new] = used_in.emplace(share.step, &span);
      // Two optimizers may share a part of the model on purpose.
      const bool shared = entry->second->last == span.last && entry->second->source() != span.source();
      if (is_new || shared || !span.content.measured) continue;
      const std::int64_t batch = course.lane->steps[share.step].batch;
      c.error(kTwice, c.run.at(course.rank, span.last), span.source(),
              fmt::format("batch {}'s gradient was used twice: in window {}, and again in window {}", batch,
                          entry->second->index, span.index));
      break;
    }
  }
}

/// The losses that this optimizer follows. In a GAN, the generator's loss leaves a gradient on the discriminator too,
/// and that is meant to be cleared.
std::set<std::string> followed_losses(const Course& course) {
  std::set<std::string> followed;
  for (const Span& span : course.spans) {
    for (const Share& share : span.content.shares) {
      if (share.rank == course.rank) followed.insert(course.pass(share.step).site.value_or(""));
    }
  }
  return followed;
}

void check_lost(const Case& c, const Course& course) {
  const std::set<std::string> followed = followed_losses(course);
  for (const Clearing& clearing : course.clearings) {
    const std::int64_t last = clearing.batches.back();
    const Span* span = course.span_of(last);
    // After a fault, dropping the window so far is a policy like any other.
    if (span == nullptr || span->update == nullptr || !span->quiet || c.is_echo(last) || may_be_out_of_step(c, *span))
      continue;
    if (c.run.trace.troubled(clearing.batches.front(), clearing.noticed_at)) continue;
    const history::Backward& pass = course.pass(clearing.steps.front());
    const bool fed_the_batch = span->weights.contains({course.rank, last}) || span->size() == 1;
    const bool all_lost = followed.empty() && span->content.shares.empty();
    if (!all_lost && fed_the_batch && !followed.contains(pass.site.value_or(""))) continue;
    if (!all_lost && span->size() == 1 && span->content.shares.empty()) continue;  // Skipped by choice.
    if (course.crosses_epochs(last, clearing.noticed_at) && !all_lost) {
      c.warn(kDroppedTail, c.run.at(course.rank, last), span->source(),
             fmt::format("the tail is dropped: batch {}'s gradient was cleared when the next epoch began", last));
    } else if (all_lost || !span->content.shares.empty()) {
      c.error(
          kLost, c.run.at(course.rank, last), clearing.source.value_or(pass.source.value_or("")),
          fmt::format("batch {}'s gradient was lost: it was cleared before the step of window {}", last, span->index));
    }
  }
}

void check_bad_loss_policy(const Case& c, const Course& course) {
  const BadLoss declared = c.policy().bad_loss;
  for (const BatchTrace& batch : course.trace->batches) {
    const std::int64_t number = batch.batch.batch;
    const Span* span = course.span_of(number);
    if (!batch.bad_loss() || span == nullptr || c.is_echo(number) || &batch == &course.trace->batches.back()) continue;
    const bool entered = std::ranges::any_of(span->content.shares, [&](const Share& share) {
      return share.rank == course.rank && course.lane->steps[share.step].batch == number;
    });
    const bool as_declared = declared == BadLoss::backward     ? batch.gave_gradient
                             : declared == BadLoss::drop_batch ? !entered
                                                               : !span->applied();
    if (as_declared) continue;
    c.error(kBadLossPolicy, c.run.at(course.rank, number), course.loss_source(number),
            fmt::format("batch {}'s loss was not finite and {}, which is not `bad_loss: {}`", number,
                        entered                                                ? "its gradient entered the window"
                        : batch.gave_gradient || declared != BadLoss::backward ? "its window was applied"
                                                                               : "it had no backward pass",
                        name_of(declared)));
  }
}

}  // namespace

void check_usage(const Case& c) {
  for (const Course& course : c.run.courses) {
    check_twice(c, course);
    check_lost(c, course);
    if (c.declares("bad_loss") && course.lane_number == c.run.main()->lane_number) check_bad_loss_policy(c, course);
  }
}

}  // namespace misstep::checker::script

// accumulation-exact: the windows' size, their tails, and the batches' weights in them.

#include <fmt/format.h>

#include <algorithm>
#include <utility>

#include "harness/checker/property.h"
#include "harness/checker/script/rules.h"
#include "harness/checker/sketch.h"
#include "harness/support/text.h"

namespace misstep::checker::script {
namespace {

constexpr std::string_view kExact = "accumulation-exact";
constexpr Cause kSummed{kExact, "summed-loss", "divide the loss by the number of batches or units in the window"};
constexpr Cause kDividedTwice{kExact, "divided-twice", "divide once: the framework or DDP may have done so already"};
constexpr Cause kMeanOfMeans{kExact, "mean-of-means",
                             "sum each batch's loss, and divide by the units of the whole window, over all ranks"};
constexpr Cause kLightTail{kExact, "light-tail", "divide a short window by the number of batches that it really has"};
constexpr Cause kLeakingTail{kExact, "leaking-tail",
                             "also step after an epoch's last batch, or clear the gradient there"};
constexpr Cause kCarried{kExact, "carried-window",
                         "when the batch that is skipped is a window's last, still step or clear the gradient"};
constexpr Cause kNotAsDeclared{kExact, "not-as-declared", "change the loop, or what `trainer` declares"};

double tolerance_of(const Course& course) {
  return course.lane->start.precision.value_or(Precision::fp32) == Precision::fp32 ? 2e-3 : 0.04;
}

std::int64_t units_of(const Study& run, const std::pair<int, std::int64_t>& batch) {
  return run.trace.ranks[batch.first].batches[batch.second].units();
}

void check_declared_weights(const Case& c, const Course& course, const Span& span) {
  const Normalise normalise = c.policy().normalise;
  const auto share = [&](const auto& batch) {
    return normalise == Normalise::units ? static_cast<double>(units_of(c.run, batch)) : 1.0;
  };
  double shares = 0;
  for (const auto& [batch, weight] : span.weights) shares += share(batch);
  const double divisor =
      normalise == Normalise::fixed ? static_cast<double>(course.usual_size * std::ssize(c.run.trace.ranks)) : shares;
  // Of a loss with several terms, only the proportions are known.
  const double unit = span.one_term ? 1 / divisor : span.total() / shares;
  for (const auto& [batch, weight] : span.weights) {
    if (nearly_equal(weight, share(batch) * unit, tolerance_of(course))) continue;
    return c.error(kNotAsDeclared, c.run.at(batch.first, batch.second), course.loss_source(batch.second),
                   fmt::format("batch {} has the weight {:.4g} in its update, and `normalise: {}` gives it {:.4g}",
                               batch.second, weight, name_of(normalise), share(batch) * unit));
  }
  if (!span.one_term && !nearly_equal(unit, 1 / divisor, tolerance_of(course))) {
    c.verdicts.inconclusive(kExact,
                            "the loss has several terms, so the total of its weights cannot be held to `normalise`");
  }
}

/// True if it found something, which a light tail would only echo.
bool check_total(const Case& c, const Course& course, const Span& span) {
  const auto total = usual_total(course);
  if (!total || !span.one_term || span.size() != course.usual_size) return false;
  const auto size = static_cast<double>(course.usual_size);
  const auto ranks = static_cast<double>(c.run.trace.ranks.size());
  const auto [batch, weight] = *span.weights.begin();
  const auto is = [&](double value) {
    return !nearly_equal(value, 1, 0.1) && nearly_equal(*total, value, tolerance_of(course));
  };
  const auto units = static_cast<double>(units_of(c.run, batch));
  const bool sums_units = is(units) || is(units * size);
  const bool summed = is(size) || is(size * ranks) || is(ranks) || sums_units;
  // A total that is short because some batches hardly count has another cause.
  const bool all_count =
      std::ranges::all_of(span.weights, [&](const auto& entry) { return entry.second > *total / size / ranks / 50; });
  if (!summed && (!all_count || (!is(1 / size) && !is(1 / ranks)))) return false;
  c.warn(summed ? kSummed : kDividedTwice, c.run.at(batch.first, batch.second), course.loss_source(batch.second),
         fmt::format("the loss is {}: each batch has the weight {:.4g}, and a window {:.4g} in all, where a mean has 1",
                     summed ? "summed, not averaged" : "divided twice", weight, *total));
  return true;
}

void check_mean_of_means(const Case& c, const Course& course, const Span& span) {
  const auto ends =
      std::ranges::minmax_element(span.weights, {}, [&](const auto& entry) { return units_of(c.run, entry.first); });
  const auto& fewest = *ends.min;
  const auto& most = *ends.max;
  const std::int64_t low = units_of(c.run, fewest.first);
  const std::int64_t high = units_of(c.run, most.first);
  const double tolerance = tolerance_of(course);
  if (nearly_equal(static_cast<double>(low), static_cast<double>(high), 3 * tolerance)) return;
  if (!std::ranges::all_of(span.weights,
                           [&](const auto& entry) { return nearly_equal(entry.second, most.second, tolerance); }))
    return;
  c.warn(kMeanOfMeans, c.run.at(fewest.first.first, fewest.first.second), course.loss_source(fewest.first.second),
         fmt::format("the update is a mean of means: a batch of {} has the same weight, {:.4g}, as one of {}",
                     counted(low, "unit"), most.second, high));
}

void check_tail(const Case& c, const Course& course, const TailSeen& tail, bool total_is_odd) {
  const Span& span = *tail.span;
  const std::string weight = span.weighed() ? fmt::format(" and a total weight of {:.3g}", span.total()) : "";
  const std::string message =
      tail.kind == Tail::drop ? fmt::format("the tail is dropped: the epoch's last {} never reached an update",
                                            counted(tail.batches, "batch", "batches"))
      : tail.kind == Tail::leak
          ? fmt::format("the tail leaks into the next epoch: window {} has {}{}, where others have {}", span.index,
                        counted(span.size(), "batch", "batches"), weight, course.usual_size)
      : tail.kind == Tail::span
          ? fmt::format("window {} spans two epochs", span.index)
          : fmt::format("the tail is {}: window {} has {} of {} batches{}", tail.light ? "light" : "applied",
                        span.index, span.size(), course.usual_size, weight);
  const Location where = c.run.at(0, span.last);
  const auto stepped = std::ranges::find_if(course.spans, &Span::applied);
  const std::string source =
      tail.light || stepped == course.spans.end() ? course.loss_source(span.last) : stepped->source();
  const bool is_end_of_run = tail.kind == Tail::drop && &span == &course.spans.back();
  if (c.declares("tail")) {
    if (tail.kind == c.policy().tail || (is_end_of_run && c.policy().tail != Tail::step)) return;
    c.error(tail.kind == Tail::drop   ? kDroppedTail
            : tail.kind == Tail::leak ? kLeakingTail
                                      : kNotAsDeclared,
            where, source, fmt::format("{}; `tail: {}` is declared", message, name_of(c.policy().tail)));
  } else if (tail.kind == Tail::drop || tail.kind == Tail::leak) {
    c.warn(tail.kind == Tail::drop ? kDroppedTail : kLeakingTail, where, source, message);
  } else if (tail.light && !total_is_odd && !c.declares("normalise")) {
    c.warn(kLightTail, where, source, message);
  }
}

/// A loop that skips a window's last batch may jump over its step too.
void check_carried(const Case& c, const Course& course, const Span& span) {
  const Course* clean = c.clean.find(course.lane_number, course.rank);
  const auto total = clean != nullptr ? usual_total(*clean) : std::nullopt;
  if (span.quiet || !span.applied() || span.weights.empty() || !total) return;
  const Span* usual = clean->span_of(span.last);
  const double allowed = std::max(*total, usual != nullptr && usual->weighed() ? usual->total() : 0);
  // Windows that a skip has shifted meet the epoch's end elsewhere, which is the tail's doing.
  if (span.total() < allowed * 1.1 || span.size() <= course.usual_size) return;
  const Location where = c.run.at_culprit(0, span.first, span.last);
  const Span* struck = clean->span_of(*where.batch);
  if (struck == nullptr || struck->update == nullptr || struck->last != *where.batch || struck->last == span.last)
    return;
  c.warn(kCarried, where, span.source(),
         fmt::format("skipping batch {} skipped its window's step too, so the next update has {} batches and a total "
                     "weight of {:.3g}",
                     *where.batch, span.weights.size(), span.total()));
}

void check_course(const Case& c, const Course& course) {
  if (c.declares("accumulation") && course.usual_size != c.policy().accumulation && &course == c.run.main() &&
      !course.spans.empty()) {
    c.error(kNotAsDeclared, c.run.at(0, course.spans[0].last), course.spans[0].source(),
            fmt::format("a window has {}, and `accumulation: {}` is declared",
                        counted(course.usual_size, "batch", "batches"), c.policy().accumulation));
  }
  bool total_is_odd = false;
  for (const Span& span : course.spans) {
    if (c.is_echo(span.last + 1)) break;
    check_carried(c, course, span);
    if (span.quiet && span.applied() && span.content.broken_at) {
      const std::string why =
          fmt::format("the gradient changed in a way that the ledger cannot follow, at {}, before the step at {}",
                      describe(c.run.at(0, *span.content.broken_at)), span.source());
      c.verdicts.inconclusive(kExact, why);
      c.verdicts.inconclusive("batch-used-once", why);
    }
    // A gradient that is used twice, or lost, spoils the weights too. That is for batch-used-once to report.
    const auto own = std::ranges::count_if(span.weights, [](const auto& entry) { return entry.first.first == 0; });
    if (!span.weighed() || own != span.size()) continue;
    c.verdicts.exercised(kExact);
    if (c.declares("normalise")) {
      check_declared_weights(c, course, span);
    } else if (c.run.trace.before_faults(span.last)) {
      total_is_odd = check_total(c, course, span) || total_is_odd;
      check_mean_of_means(c, course, span);
    }
  }
  for (const TailSeen& tail : tails_of(c.run, course)) {
    if (c.run.trace.before_faults(tail.span->last) && !c.is_echo(tail.span->last))
      check_tail(c, course, tail, total_is_odd);
  }
}

}  // namespace

void check_weights(const Case& c) {
  for (const Course& course : c.run.courses) {
    if (course.rank == 0) check_course(c, course);
  }
}

}  // namespace misstep::checker::script

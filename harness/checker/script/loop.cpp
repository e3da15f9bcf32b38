#include "harness/checker/script/loop.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>

#include "harness/checker/sketch.h"
#include "harness/support/text.h"

namespace misstep::checker::script {
namespace {

std::optional<TailSeen> tail_at(const Study& study, const Course& course, const Span& span,
                                std::optional<double> total) {
  const std::int64_t usual = course.usual_size;
  const bool is_last = span.last + 1 == std::ssize(course.trace->batches);
  const bool ends_epoch =
      !course.knows_epochs() || course.crosses_epochs(span.last, span.last + 1) || (is_last && !study.trace.cut);
  if (span.update == nullptr) {
    // The batch may have been for another optimizer alone.
    const bool had_gradient = course.trace->batches[span.last].gave_gradient &&
                              std::ranges::binary_search(course.lane->steps, span.last, {}, &Step::batch);
    const bool is_short = span.size() < usual && (!is_last || study.trace.end.outcome == Outcome::completed);
    return had_gradient && is_short && ends_epoch ? std::optional<TailSeen>({Tail::drop, false, span.size(), &span})
                                                  : std::nullopt;
  }
  const bool crosses = course.crosses_epochs(span.first, span.last);
  if (span.size() > usual && (crosses || !course.knows_epochs()))
    return TailSeen{Tail::leak, false, span.size() - usual, &span};
  if (crosses) return TailSeen{span.size() == usual ? Tail::span : Tail::leak, false, span.size(), &span};
  if (span.size() >= usual || !ends_epoch || (span.index == 0 && !course.knows_epochs())) return std::nullopt;
  const double halfway = static_cast<double>(span.size() + usual) / static_cast<double>(2 * usual);
  return TailSeen{Tail::step, total && span.weighed() && span.total() / *total < halfway, span.size(), &span};
}

std::string describe_tail(const std::vector<TailSeen>& tails) {
  if (tails.empty()) return "";
  const TailSeen& tail = tails.front();
  switch (tail.kind) {
    case Tail::drop:
      return fmt::format("; the tail of {} is dropped", tail.batches);
    case Tail::leak:
      return "; the tail leaks into the next epoch";
    case Tail::span:
      return "; windows span epochs";
    default:
      return fmt::format("; the tail of {} is applied{}", tail.batches,
                         tail.span->weighed() ? fmt::format(" with a total weight of {:.3g}", tail.span->total()) : "");
  }
}

std::string describe_weights(const Course& course) {
  const auto is_whole = [&](const Span& span) { return span.weighed() && span.size() == course.usual_size; };
  const auto whole = std::ranges::find_if(course.spans, is_whole);
  if (whole == course.spans.end()) return "not measured";
  if (std::ssize(whole->weights) < whole->size())
    return fmt::format("only {} of a window's batches reach its update", whole->weights.size());
  const bool even = std::ranges::all_of(course.spans, [&](const Span& span) {
    return !is_whole(span) || std::ranges::all_of(span.weights, [&](const auto& entry) {
      return nearly_equal(entry.second, span.weights.begin()->second, 0.01);
    });
  });
  std::vector<std::string> shown;
  for (const auto& [batch, weight] : whole->weights) {
    if (shown.size() < (even ? 1 : 4)) shown.push_back(fmt::format("{:.3g}", weight));
  }
  return fmt::format("{}{}; {}", fmt::join(shown, ", "), even ? " for each batch" : " and so on, batch by batch",
                     !whole->one_term       ? "the loss has several terms, so their total is not judged"
                     : !usual_total(course) ? "their total varies, and is not judged"
                                            : fmt::format("{:.3g} in all", whole->total()));
}

std::string describe_step(const Course& course) {
  const auto applied = std::ranges::find_if(course.spans, &Span::applied);
  if (applied == course.spans.end()) return "none was applied";
  const history::Clip* clip = applied->content.clip;
  const auto limit = applied->clip_limit();
  std::string text = course.lane->start.optimizer.value_or("by hand");
  if (!applied->source().empty()) text += " at " + applied->source();
  text += limit ? fmt::format(", clipped to a {} of {:.3g}", clip->by_norm ? "norm" : "value", *limit)
          : clip != nullptr && !clip->limit ? ", clipped by hand"
          : applied->update->end->clip != 1 ? ", clipped"
                                            : ", with no call to clip";
  const Pace pace = pace_of_schedule(course);
  return text + (pace == Pace::slower  ? ""
                 : pace == Pace::batch ? "; the rate moves at every batch"
                                       : "; the rate moves at every update");
}

std::vector<std::string> describe_loop(const Study& clean, const Loop& loop) {
  const Course& course = *clean.main();
  std::int64_t parameters = 0;
  for (const Course& any : clean.courses) parameters += any.rank == 0 ? any.lane->start.parameters : 0;
  std::vector<std::string> lines{fmt::format("model: {} on {}, {}", counted(parameters, "parameter"),
                                             course.lane->start.device, counted(loop.ranks, "rank"))};
  if (const std::string source = course.loss_source(loop.steady); !source.empty())
    lines.push_back("loss: made at " + source);
  const bool shows_epochs = loop.epoch && (*loop.epoch != loop.window || loop.window == 1);
  lines.push_back(fmt::format("windows: {} for each update (accumulation {}); {}{}",
                              counted(loop.window, "batch", "batches"), loop.window,
                              shows_epochs ? fmt::format("epochs of {}", counted(*loop.epoch, "batch", "batches"))
                              : loop.cut && !loop.epoch ? "no epoch ended in this time, so no tail was tested"
                                                        : "no further epochs",
                              describe_tail(tails_of(clean, course))));
  lines.push_back("weights: " + describe_weights(course));
  lines.push_back(fmt::format(
      "precision: {}, {}", name_of(precision_of(clean.trace)),
      loop.has_scaler ? fmt::format("with a GradScaler that starts at {:g}", course.trace->batches[0].batch.scale)
                      : "with no GradScaler"));
  for (const Course& any : clean.courses) {
    if (any.rank == 0 && lines.size() < 9) lines.push_back("update: " + describe_step(any));
  }
  if (loop.redirected)
    lines.emplace_back(
        "device: redirected from CUDA to the CPU, which tests the loop's decisions and not a GPU's numerics");
  return lines;
}

std::int64_t first_steady_batch(const Course& course) {
  const auto applied = std::ranges::find_if(course.spans, &Span::applied);
  if (applied == course.spans.end()) return 0;
  // A fault needs a window after its own, to show whether the loop recovers.
  const auto later = std::find_if(applied + 1, course.spans.end(), [&](const Span& span) {
    return span.applied() && span.size() == course.usual_size && span.index + 1 < std::ssize(course.spans);
  });
  return (later != course.spans.end() ? later : applied)->first;
}

}  // namespace

std::vector<TailSeen> tails_of(const Study& study, const Course& course) {
  std::vector<TailSeen> tails;
  const std::optional<double> total = usual_total(course);
  for (const Span& span : course.spans) {
    const auto tail = span.quiet ? tail_at(study, course, span, total) : std::nullopt;
    // What is left at the very end is dropped whatever the loop does between epochs.
    const bool leftover = tail && tail->kind == Tail::drop && &span == &course.spans.back() && !tails.empty();
    if (tail && !leftover) tails.push_back(*tail);
  }
  return tails;
}

std::optional<double> usual_total(const Course& course) {
  std::vector<double> totals;
  for (const Span& span : course.spans) {
    if (span.weighed() && span.size() == course.usual_size) totals.push_back(span.total());
  }
  if (totals.empty()) return std::nullopt;
  const auto [low, high] = std::ranges::minmax(totals);
  return nearly_equal(low, high, 0.05) && low > 0 ? std::optional(totals[0]) : std::nullopt;
}

Pace pace_of_schedule(const Course& course) {
  std::int64_t within = 0;
  std::int64_t between = 0;
  const Span* previous = nullptr;
  for (const Span& span : course.spans) {
    if (!span.applied() || !span.quiet) continue;
    // A loop may set the rate anywhere in a window, once.
    std::int64_t changes = 0;
    for (std::int64_t batch = std::max<std::int64_t>(span.first, 1); batch <= span.last; ++batch) {
      const bool changed = course.trace->batches[batch].batch.lr != course.trace->batches[batch - 1].batch.lr;
      changes += changed && !course.crosses_epochs(batch - 1, batch) ? 1 : 0;
    }
    within += changes > 1 ? 1 : 0;
    // Where the outer loop counts updates, as in `for step: for micro_batch`, every window looks like an epoch.
    const bool is_own_epoch =
        course.crosses_epochs(span.first - 1, span.first) && course.crosses_epochs(span.last, span.last + 1);
    const bool same_epoch = previous != nullptr && (is_own_epoch || !course.crosses_epochs(previous->last, span.last));
    between += same_epoch && previous->update->end->lr != span.update->end->lr ? 1 : 0;
    previous = &span;
  }
  return within > 1 ? Pace::batch : between > 1 ? Pace::update : Pace::slower;
}

Precision precision_of(const Trace& trace) {
  for (const BatchTrace& batch : trace.ranks[0].batches) {
    if (batch.loss && batch.loss->precision != Precision::fp32) return batch.loss->precision;
  }
  return Precision::fp32;
}

const Span* lasting_from(const Course& course, std::int64_t (*count)(const history::State&)) {
  const Span* first = nullptr;
  for (const Span& span : course.spans) {
    if (span.update == nullptr || !span.update->end) continue;
    if (count(span.update->end->state) <= count(course.lane->start.state)) {
      first = nullptr;
    } else if (first == nullptr) {
      first = &span;
    }
  }
  return first;
}

const Span* poisoning(const Course& course) {
  return lasting_from(course, [](const history::State& state) {
    return state.weights.nonfinite + state.optimizer.nonfinite +
           (state.first_moment ? state.first_moment->nonfinite : 0);
  });
}

Loop learn_loop(const Study& clean) {
  const Course& course = *clean.main();
  Loop loop{.ranks = static_cast<int>(clean.trace.ranks.size()),
            .batches = clean.trace.batches(),
            .window = course.usual_size,
            .optimizers = std::ranges::count(clean.courses, 0, &Course::rank),
            .updates = std::ranges::count_if(course.spans, &Span::applied),
            .steady = first_steady_batch(course),
            .saves = course.trace->saves,
            .cut = clean.trace.cut,
            .on_gpu = course.lane->start.device != "cpu"};
  for (std::int64_t batch = 1; batch < loop.batches && !loop.epoch; ++batch) {
    if (course.crosses_epochs(batch - 1, batch)) loop.epoch = batch;
  }
  if (const Span* span = poisoning(course)) loop.sound_until = span->first;
  for (const BatchTrace& batch : course.trace->batches) loop.has_scaler = loop.has_scaler || batch.batch.scale != 1;
  for (const RankTrace& rank : clean.trace.ranks)
    loop.redirected = loop.redirected || rank.end.redirected.value_or(false);
  loop.lines = describe_loop(clean, loop);
  return loop;
}

}  // namespace misstep::checker::script

// The loss scale: an update must not depend on it (accumulation-exact), and it must move soundly
// (scale-follows-policy).

#include <fmt/format.h>

#include <algorithm>
#include <cmath>

#include "harness/checker/scaler_model.h"
#include "harness/checker/script/rules.h"
#include "harness/checker/sketch.h"

namespace misstep::checker::script {
namespace {

constexpr std::string_view kScale = "scale-follows-policy";
constexpr Cause kStillScaled{"accumulation-exact", "still-scaled",
                             "unscale exactly once: call `scaler.step(optimizer)`, and not `optimizer.step()`"};
constexpr Cause kPartlyScaled{"accumulation-exact", "partly-scaled",
                              "call `scaler.scale(loss).backward()` on every path, under `no_sync` too"};
constexpr Cause kClipsScaled{"accumulation-exact", "clip-before-unscale",
                             "call `scaler.unscale_(optimizer)` before clipping"};
constexpr Cause kClipPolicy{"accumulation-exact", "clip-not-as-declared", "change the loop, or `clip_norm`"};
constexpr Cause kMovesWithin{kScale, "within", "call `scaler.update()` once for each window, after its step"};
constexpr Cause kScalerPolicy{kScale, "not-as-declared", "change the scaler, or what `scaler` declares"};

/// A quarter of the scale changes a faulty update fourfold, and a sound one only by rounding.
bool is_far_from_one(std::vector<double> ratios) {
  if (ratios.empty()) return false;
  std::ranges::sort(ratios);
  return std::abs(std::log(ratios[ratios.size() / 2])) > std::log(2.5);
}

void report_clip(const Case& c, const Span& span) {
  c.error(kClipsScaled, c.run.at(0, span.last), span.content.clip->source.value_or(""),
          fmt::format("the clipping depends on the loss scale: the gradient is clipped to {:g} while it is still "
                      "scaled, which is {:.3g} once unscaled",
                      *span.content.clip->limit, *span.clip_limit()));
}

void report_scaled(const Case& c, const Span& span) {
  c.error(kStillScaled, c.run.at(0, span.last), span.source(),
          fmt::format("the update {}: its batches have a total weight of {:.4g}",
                      span.total() > 8
                          ? "is still scaled"
                          : "depends on the loss scale, as when it is clipped before it is unscaled, or unscaled twice",
                      span.total()));
}

/// A batch of the window whose weight moved just as the scale did, or inversely.
std::optional<std::pair<int, std::int64_t>> batch_that_follows(const Span& span, const Span& other, double scales) {
  for (const auto& [batch, weight] : span.weights) {
    const auto twin = other.weights.find(batch);
    if (twin == other.weights.end()) continue;
    const double ratio = weight / twin->second;
    if (nearly_equal(ratio, scales, 0.05) || nearly_equal(ratio, 1 / scales, 0.05)) return batch;
  }
  return std::nullopt;
}

/// False if the second run gives no evidence.
bool compare_with_rescaled(const Case& c, const Course& clean, const Course& rescaled) {
  std::vector<double> totals;
  std::vector<double> limits;
  const Span* first = nullptr;
  std::vector<std::pair<int, std::int64_t>> followers;
  for (const Span& span : clean.spans) {
    const Span* other = rescaled.span_of(span.last);
    if (other == nullptr || other->size() != span.size() || !span.applied() || !other->applied() ||
        span.weights.empty() || other->weights.empty())
      continue;
    const double scales = clean.scale_of(span) / rescaled.scale_of(*other);
    if (!is_far_from_one({scales}) || totals.size() == 5) continue;
    if (const auto batch = batch_that_follows(span, *other, scales)) followers.push_back(*batch);
    first = first != nullptr ? first : &span;
    totals.push_back(std::abs(span.total() / other->total()));
    if (span.clip_limit() && other->clip_limit() && first->clip_limit())
      limits.push_back(std::abs(*span.clip_limit() / *other->clip_limit()));
  }
  if (is_far_from_one(totals)) {
    report_scaled(c, *first);
  } else if (is_far_from_one(limits)) {
    report_clip(c, *first);
  } else if (2 * followers.size() > totals.size()) {
    const auto [rank, batch] = followers.front();
    c.error(
        kPartlyScaled, c.run.at(rank, batch), clean.loss_source(batch),
        fmt::format("the weight of batch {} depends on the loss scale: it was not scaled as the rest of its window was",
                    batch));
  }
  return first != nullptr;
}

/// For a scale that the loop keeps by hand, which the probe cannot change.
void judge_by_size(const Case& c, const Course& clean) {
  const auto span =
      std::ranges::find_if(clean.spans, [](const Span& any) { return any.applied() && !any.weights.empty(); });
  if (span == clean.spans.end() || (precision_of(c.clean.trace) != Precision::fp16 && clean.scale_of(*span) == 1))
    return;
  const Share& share = span->content.shares.front();
  const double seed =
      c.clean.find(clean.lane_number, share.rank)->pass(share.step).seed * static_cast<double>(clean.usual_size);
  const double units = static_cast<double>(clean.trace->batches[span->last].units());
  const double total = span->total();
  const bool is_power_of_two = nearly_equal(total, std::exp2(std::round(std::log2(total))), 1e-3);
  const bool is_sum =
      nearly_equal(seed, units, 1e-3) || nearly_equal(seed, units * static_cast<double>(clean.usual_size), 1e-3);
  if (total >= 128 && is_power_of_two && !is_sum &&
      total > static_cast<double>(clean.usual_size * std::ssize(c.clean.trace.ranks))) {
    report_scaled(c, *span);
  } else if (span->clip_limit() && span->content.since_clip * span->update->multiplier() < 0.01 &&
             *span->clip_limit() < 0.02) {
    report_clip(c, *span);
  }
}

void check_declared_clip(const Case& c, const Course& course) {
  for (const Span& span : course.spans) {
    if (!span.weighed()) continue;
    const auto limit = span.clip_limit();
    const auto declared = c.policy().clip_norm;
    const double norm = span.update->gradient.held.norm * span.update->multiplier() * span.update->end->clip;
    // Clipping by hand shows only in the norm.
    if (declared ? (limit ? nearly_equal(*limit, *declared, 0.02) : norm <= *declared * 1.02) : !limit) continue;
    c.error(kClipPolicy, c.run.at(0, span.last), span.source(),
            fmt::format(
                "window {} was {}, and `clip_norm` is declared as {}", span.index,
                limit ? fmt::format("clipped to {:.4g}", *limit) : fmt::format("applied with a norm of {:.4g}", norm),
                declared ? fmt::format("{:g}", *declared) : "null"));
  }
}

void check_constant(const Case& c, const Course& course) {
  for (const Span& span : course.spans) {
    if (course.scale_of(span) != 1) c.verdicts.exercised(kScale);
    if (!span.applied() || c.run.trace.fired(FaultKind::rank_drift) || c.is_echo(span.last)) continue;
    for (const Share& share : span.content.shares) {
      const std::int64_t batch = share.rank == course.rank ? course.lane->steps[share.step].batch : span.last;
      const double scale = course.trace->batches[batch].batch.scale;
      if (batch < span.first || scale == course.scale_of(span)) continue;
      c.error(kMovesWithin, c.run.at(course.rank, span.last), span.source(),
              fmt::format("the scale went from {:g} to {:g} inside window {}, whose batches were then unscaled alike",
                          scale, course.scale_of(span), span.index));
    }
  }
}

void check_declared_scaler(const Case& c, const Course& course) {
  const double first = course.trace->batches[0].batch.scale;
  const auto& declared = c.policy().scaler;
  if (declared ? c.declares("scaler.initial") && first != declared->initial : first != 1) {
    return c.error(
        kScalerPolicy, c.run.at(0, 0), course.loss_source(0),
        fmt::format("the scale starts at {:g}, and {:g} is declared", first, declared ? declared->initial : 1));
  }
  if (!declared || first == 1) return;
  ScalerPolicy policy = *declared;
  if (!c.declares("scaler.min")) policy.min.reset();
  ScalerModel model(policy);
  for (const Span& span : course.spans) {
    if (span.update == nullptr || !span.update->end || c.is_echo(span.last)) continue;
    const double scale = course.scale_of(span);
    const double next =
        span.update->gradient.held.finite() ? model.after_clean(scale) : model.after_overflow(scale).value_or(scale);
    if (nearly_equal(next, span.update->end->state.scale, 1e-6)) continue;
    c.error(kScalerPolicy, c.run.at_culprit(0, span.first, span.last), span.source(),
            fmt::format("after window {} the scale went from {:g} to {:g}, and the declared scaler gives {:g}",
                        span.index, scale, span.update->end->state.scale, next));
  }
}

}  // namespace

void check_scaling(const Case& c) {
  for (const Course& clean : c.clean.courses) {
    if (clean.rank != 0) continue;
    const Course* rescaled =
        c.references.rescaled != nullptr ? c.references.rescaled->find(clean.lane_number, 0) : nullptr;
    if (rescaled == nullptr || !compare_with_rescaled(c, clean, *rescaled)) judge_by_size(c, clean);
  }
  for (const Course& course : c.run.courses) check_constant(c, course);
  if (c.declares("clip_norm")) check_declared_clip(c, *c.run.main());
  if (c.declares("scaler") && c.run.trace.batches() > 0) check_declared_scaler(c, *c.run.main());
}

}  // namespace misstep::checker::script

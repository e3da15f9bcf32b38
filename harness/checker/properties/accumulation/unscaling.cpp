#include <fmt/format.h>

#include <algorithm>
#include <cmath>

#include "harness/checker/ledger/sketch.h"
#include "harness/checker/properties/accumulation/checks.h"

namespace misstep::checker {
namespace {

constexpr Cause kStillScaled{"still-scaled",
                             "unscale exactly once: call `scaler.step(optimizer)`, and not `optimizer.step()`"};
constexpr Cause kScaledByHand{"still-scaled", "divide the gradient by the loss scale before the step"};
constexpr Cause kUnscaledTwice{"still-scaled",
                               "unscale exactly once: call `scaler.update()` only after the last optimizer's step, and "
                               "divide by hand only what no scaler steps"};
constexpr Cause kPartlyScaled{"partly-scaled",
                              "call `scaler.scale(loss).backward()` on every path, under `no_sync` too"};
constexpr Cause kClipsScaled{"clip-before-unscale", "call `scaler.unscale_(optimizer)` before clipping"};

/// A quarter of the scale changes a faulty update fourfold, and a sound one only by rounding. This lies between.
constexpr double kFarFromOne = 2.5;
constexpr double kFollowsScaleTolerance = 0.05;
/// Later updates of the two runs have drifted apart by rounding.
constexpr std::size_t kUpdatesCompared = 5;
// No second run can change a scale that the loop keeps by hand. It is known by its size: a power of two or of ten, and
// where the loss has several terms, above their usual coefficients.
constexpr double kSmallestScale = 32;
constexpr double kSmallestScaleOfSeveralTerms = 128;
constexpr double kRoundTolerance = 1e-3;
// And a clip before such a scale is divided out is known by a limit that no one would choose.
constexpr double kLargestUnscaling = 0.01;
constexpr double kSmallestChosenClip = 0.02;

struct Dependence {
  const Cause* cause = nullptr;
  Location where;
  std::string source;
  std::string message;
};

bool is_far_from_one(std::vector<double> ratios) {
  if (ratios.empty()) return false;
  std::ranges::sort(ratios);
  return std::abs(std::log(ratios[ratios.size() / 2])) > std::log(kFarFromOne);
}

Dependence clips_scaled(const UpdateSample& update) {
  return {&kClipsScaled, update.where, update.clip ? update.clip->source.value_or("") : "",
          fmt::format("the clipping depends on the loss scale: the gradient is clipped to {:g} while it is still "
                      "scaled, which is {:.3g} once unscaled",
                      *update.clip_limit / update.unscaled_after_clip, *update.clip_limit)};
}

Dependence is_scaled(const UpdateSample& update, const Cause& cause) {
  return {&cause, update.where, update.step_source,
          fmt::format("the update {}: its batches have a total weight of {:.4g}",
                      &cause != &kUnscaledTwice
                          ? "is still scaled"
                          : "depends on the loss scale, as when it is clipped before it is unscaled, or unscaled twice",
                      update.total)};
}

/// A batch of the window whose weight moved just as the scale did, or inversely.
std::optional<Location> batch_that_follows(const UpdateSample& update, const UpdateSample& other, double scales) {
  for (const auto& [place, batch] : update.weights) {
    const auto same = other.weights.find(place);
    if (same == other.weights.end()) continue;
    const double ratio = batch.weight / same->second.weight;
    if (nearly_equal(ratio, scales, kFollowsScaleTolerance) || nearly_equal(ratio, 1 / scales, kFollowsScaleTolerance))
      return Location{place.first, update.where.window, place.second};
  }
  return std::nullopt;
}

/// Nothing if the second run gives no evidence.
std::optional<Dependence> compare_with_quarter_scale(const OptimizerProfile& profile) {
  std::vector<double> totals;
  std::vector<double> limits;
  std::vector<Location> followers;
  const UpdateSample* first = nullptr;
  for (const UpdateSample& update : profile.samples) {
    const auto other = std::ranges::find(profile.samples_at_quarter_scale, update.where.batch,
                                         [](const UpdateSample& any) { return any.where.batch; });
    if (other == profile.samples_at_quarter_scale.end() || other->size != update.size || update.total == 0 ||
        other->total == 0)
      continue;
    const double scales = update.scale / other->scale;
    if (!is_far_from_one({scales}) || totals.size() == kUpdatesCompared) continue;
    if (const auto batch = batch_that_follows(update, *other, scales)) followers.push_back(*batch);
    first = first != nullptr ? first : &update;
    totals.push_back(std::abs(update.total / other->total));
    if (update.clip_limit && other->clip_limit && first->clip_limit)
      limits.push_back(std::abs(*update.clip_limit / *other->clip_limit));
  }
  if (first == nullptr) return std::nullopt;
  const bool rises_with_scale = (totals[0] > 1) == (first->scale > profile.samples_at_quarter_scale[0].scale);
  if (is_far_from_one(totals)) return is_scaled(*first, rises_with_scale ? kStillScaled : kUnscaledTwice);
  if (is_far_from_one(limits)) return clips_scaled(*first);
  if (2 * followers.size() <= totals.size()) return Dependence{};
  return Dependence{
      &kPartlyScaled, followers[0], first->loss_source,
      fmt::format("the weight of batch {} depends on the loss scale: it was not scaled as the rest of its window was",
                  *followers[0].batch)};
}

Dependence judge_by_size(const Run& run) {
  const auto update = std::ranges::find_if(run.profile.samples, [](const UpdateSample& any) { return any.total != 0; });
  if (update == run.profile.samples.end() || (run.clean.precision != Precision::fp16 && update->scale == 1)) return {};
  const double total = std::abs(update->total);
  const auto batches = static_cast<double>(update->weights.size());
  const Weights::OfBatch& first = update->weights.begin()->second;
  const auto is_round = [&](double value) {
    return nearly_equal(value, std::exp2(std::round(std::log2(value))), kRoundTolerance) ||
           (update->one_term && nearly_equal(value, std::pow(10, std::round(std::log10(value))), kRoundTolerance));
  };
  // A sum over the units, or over each sample's, has a large total too.
  const auto is_sum_over = [&](double count) {
    return nearly_equal(total, count, kRoundTolerance) || nearly_equal(total, count * batches, kRoundTolerance) ||
           nearly_equal(total, count * static_cast<double>(update->size), kRoundTolerance);
  };
  const auto units = static_cast<double>(first.units);
  const bool is_sum = is_sum_over(1) || is_sum_over(units) || is_sum_over(units / static_cast<double>(first.samples));
  const double smallest = update->one_term ? kSmallestScale : kSmallestScaleOfSeveralTerms;
  if (total * (1 + kRoundTolerance) >= smallest && (is_round(total) || is_round(total / batches)) && !is_sum)
    return is_scaled(*update, kScaledByHand);
  if (update->one_term && total * smallest * batches <= 1 && is_round(total)) return is_scaled(*update, kUnscaledTwice);
  const bool clips = update->clip_limit && update->unscaled_after_clip < kLargestUnscaling &&
                     *update->clip_limit < kSmallestChosenClip;
  return clips ? clips_scaled(*update) : Dependence{};
}

Dependence find_dependence(const Run& run) {
  if (run.known.exhaustive) return {};
  const std::optional<Dependence> compared = compare_with_quarter_scale(run.profile);
  // Beside a GradScaler that was seen to cancel out, a constant factor is the loss's own.
  return compared ? *compared : judge_by_size(run);
}

class Unscaling : public Check {
 public:
  using Check::Check;

 private:
  void on_end() override {
    if (Dependence dependence = find_dependence(run_); dependence.cause != nullptr)
      found(*dependence.cause, dependence.where, dependence.source, std::move(dependence.message));
  }
};

}  // namespace

bool weights_follow_the_scale(const Run& run) {
  const Cause* cause = find_dependence(run).cause;
  return cause != nullptr && cause != &kClipsScaled;
}

std::unique_ptr<Check> check_unscaling(const Run& run, std::string_view property) {
  return make_check<Unscaling>(run, property);
}

}  // namespace misstep::checker

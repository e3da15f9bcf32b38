#include <fmt/format.h>

#include <algorithm>

#include "harness/checker/ledger/sketch.h"
#include "harness/checker/properties/ranks/checks.h"

namespace misstep::checker {
namespace {

constexpr Cause kShardSkipped{
    .name = "shard-skipped",
    .fix =
        "decide from all shards: all-reduce the flag, or test the whole norm, which a DTensor gives as `full_tensor()`",
    .since = 3};
constexpr Cause kScalerOfShard{
    .name = "scaler-of-shard",
    .fix = "use `ShardedGradScaler` from `torch.distributed.fsdp.sharded_grad_scaler`, which all-reduces what it finds",
    .since = 3};
constexpr Cause kClipOfShard{
    .name = "clip-of-shard",
    .fix =
        "clip by the norm over all shards: FSDP1 has its own `clip_grad_norm_` method, PyTorch's function does so for "
        "DTensors, and a pipeline's stages must all-reduce their squared norms",
    .since = 3};

/// The factor on the rank's shard between its last backward pass and its step, if that is all that was done to it.
std::optional<double> factor_on_shard(const RankWindow& rank, double rounding) {
  const auto& clip = rank.weights.composition.clip;
  const history::Summary* before = clip && clip->shard ? &*clip->shard : nullptr;
  const auto& passes = rank.batches.back().passes;
  if (before == nullptr && !passes.empty() && passes.back().backward && passes.back().backward->shard)
    before = &*passes.back().backward->shard;
  if (before == nullptr || before->zero() || !rank.gradient->shard) return std::nullopt;
  return Estimate(*before, rounding).factor_to(*rank.gradient->shard);
}

class ShardsAgree : public Check {
 public:
  using Check::Check;

 private:
  void on_window(const Evidence& evidence) override {
    const Window& window = evidence.window;
    if (!run_.survey.sharded || evidence.harmed_before) return;
    const std::optional<std::int64_t>& parted_after = run_.survey.parted_after;
    if (parted_after && window.ranks[0].find(*parted_after) != nullptr) return check_skip(window);
    const auto stepped_alike = [&](const RankWindow& rank) {
      return rank.applied && !rank.batches.empty() && rank.scale == window.ranks[0].scale;
    };
    if (std::ranges::all_of(window.ranks, stepped_alike) && !copies_differ(evidence)) check_clip(evidence);
  }

  /// Ranks that work on one batch then have different norms to clip by, through no fault of the clip.
  [[nodiscard]] bool copies_differ(const Evidence& evidence) const {
    const auto gradient = [](const RankWindow& rank) {
      const auto& passes = rank.batches.back().passes;
      return passes.empty() || !passes.back().backward ? std::nullopt : passes.back().backward->after;
    };
    const auto own = gradient(evidence.window.ranks[0]);
    return own && std::ranges::any_of(evidence.window.ranks, [&](const RankWindow& rank) {
             const auto other = run_.survey.may_share_data(0, rank.rank) ? gradient(rank) : std::nullopt;
             return other && !Estimate(*own, weight_tolerance(evidence.start) / kLinksInTolerance).fits(*other);
           });
  }

  void check_skip(const Window& window) {
    const auto stepper = std::ranges::find(window.ranks, true, &RankWindow::applied);
    const auto skipper = std::ranges::find(window.ranks, false, &RankWindow::applied);
    if (stepper == window.ranks.end() || skipper == window.ranks.end()) return;
    exercised();
    const bool by_scaler =
        skipper->gradient && skipper->gradient->scaler && skipper->scale_after < stepper->scale_after;
    found(
        by_scaler ? kScalerOfShard : kShardSkipped, window.at_culprit(*skipper), stepper->step_source(),
        fmt::format("rank {} skipped window {} and rank {} applied it, so only a part of the model was updated{}",
                    skipper->rank, window.index, stepper->rank,
                    by_scaler ? fmt::format(": each GradScaler sees only its own shard, and their scales are now {:g} "
                                            "and {:g}",
                                            skipper->scale_after, stepper->scale_after)
                              : ""));
  }

  void check_clip(const Evidence& evidence) {
    const Window& window = evidence.window;
    const double tolerance = weight_tolerance(evidence.start);
    std::vector<std::pair<double, const RankWindow*>> factors;
    for (const RankWindow& rank : window.ranks) {
      if (const auto factor = factor_on_shard(rank, tolerance / kLinksInTolerance))
        factors.emplace_back(*factor, &rank);
    }
    if (factors.empty()) return;
    const auto [least, most] = std::ranges::minmax(factors, {}, &std::pair<double, const RankWindow*>::first);
    if (nearly_equal(least.first, most.first, tolerance)) return;
    const RankWindow& rank = *least.second;
    const auto& clip = rank.weights.composition.clip;
    found(
        kClipOfShard, window.at(rank), clip && clip->source ? *clip->source : rank.step_source(),
        fmt::format("in window {} rank {} scaled its shard of the gradient by {:.4g}, and rank {} by {:.4g}: each goes "
                    "by a norm of its own",
                    window.index, rank.rank, least.first * rank.scale, most.second->rank, most.first * rank.scale));
  }

  /// A factor within one link's rounding of 1 is read as 1, which must stay well inside the weights' tolerance.
  static constexpr double kLinksInTolerance = 8;
};

}  // namespace

std::unique_ptr<Check> check_shards(const Run& run, std::string_view property) {
  return make_check<ShardsAgree>(run, property);
}

}  // namespace misstep::checker

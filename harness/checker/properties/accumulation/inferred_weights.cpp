#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>

#include "harness/checker/ledger/sketch.h"
#include "harness/checker/properties/accumulation/checks.h"
#include "harness/support/text.h"

namespace misstep::checker {
namespace {

constexpr Cause kSummedLoss{"summed-loss", "divide the loss by the number of batches or units in the window",
                            Gravity::choice};
constexpr Cause kDividedTwice{"divided-twice", "divide once: the framework or DDP may have done so already",
                              Gravity::choice};
constexpr Cause kMeanOfMeans{"mean-of-means",
                             "sum each batch's loss, and divide by the units of the whole window, over all ranks",
                             Gravity::choice};
constexpr Cause kLightTail{"light-tail", "divide a short window by the number of batches that it really has",
                           Gravity::choice};
constexpr Cause kUnexplainedWeights{
    .name = "unexplained",
    .fix = "weight each batch by its share of the window, so that the weights add up to 1",
    .gravity = Gravity::choice,
    .since = 2};

// With one batch in an update, a constant factor is a part of the loss's definition, such as the half before a squared
// error or a temperature's square. Below this range lie divisions by an accumulation, and above it loss scales.
constexpr double kSmallestCoefficient = 0.5;
constexpr double kLargestCoefficient = 31;
/// Units that differ by less than so many times the weights' tolerance cannot show a mean of means.
constexpr double kVisibleUnitDifference = 3;
constexpr std::size_t kWeightsShown = 6;

class InferredWeights : public Check {
 public:
  using Check::Check;

 private:
  void on_window(const Evidence& evidence) override {
    if (run_.known.declares("normalise") || evidence.harmed_after || follow_scale_) return;
    const Window& window = evidence.window;
    const Weighting& usual = run_.profile.weighting;
    const auto weights = usual.windows > 0 ? weights_of(window, usual.tolerance) : std::nullopt;
    if (!weights) return;
    if (usual.mixes_signs && !usual.periodic) {
      return run_.findings.add_not_tested("the batches' weights: their signs vary, as under a reward less a baseline");
    }
    if (!usual.shares_proportion_with(*weights) && weights->batches > 1) return check_odd_proportion(window, *weights);
    if (window.quiet && evidence.before_faults) check_mean_of_means(window, *weights);
    if (usual.was_clipped_by_hand(*weights)) return exercised();
    if (!usual.total && !usual.per_unit) return check_varying_total(window, *weights);
    exercised();
    if (window.quiet && evidence.before_faults && window.ranks[0].size() == run_.profile.usual_size &&
        has_usual_total(*weights))
      check_usual_total(window, *weights);
    else
      check_other_total(evidence, *weights);
  }

  void on_end() override {
    if (run_.known.exhaustive || run_.profile.linear) return;
    const bool is_compiled = run_.profile.start && run_.profile.start->compiler;
    run_.findings.add_not_tested(
        "the batches' weights: the loss is no multiple of a mean or a sum, as under a square root" +
        std::string(is_compiled ? ", or a compiled graph hides the weights of its elements" : ""));
  }

  [[nodiscard]] bool near(double a, double b) const { return nearly_equal(a, b, run_.profile.weighting.tolerance); }

  [[nodiscard]] bool has_usual_total(const WindowWeights& weights) const {
    const Weighting& usual = run_.profile.weighting;
    return (usual.total && near(weights.total, *usual.total)) ||
           (usual.per_unit && usual.is(Proportion::units) && near(weights.total / weights.units, *usual.per_unit));
  }

  void report(const Cause& cause, const Window& window, std::string message) {
    const auto [rank, batch] = window.ranks[0].weights.of_batch.begin()->first;
    const Location where{rank, window.index, batch};
    found(cause, where, window.loss_source(where), std::move(message));
  }

  void report_unexplained(const Window& window, const WindowWeights& weights, std::string_view why) {
    if (run_.history.header().format == 1) {
      return run_.findings.add_not_tested(
          "the batches' odd weights: a history of format 1 does not say whether the loss is a multiple of a mean");
    }
    std::vector<std::string> shown;
    for (const auto& [place, batch] : window.ranks[0].weights.of_batch) {
      if (shown.size() <= kWeightsShown)
        shown.push_back(shown.size() < kWeightsShown ? fmt::format("{:.4g}", batch.weight) : "...");
    }
    report(kUnexplainedWeights, window,
           fmt::format("no policy explains the weights of window {}: {}{}, {}", window.index, fmt::join(shown, ", "),
                       shown.size() > 1 ? fmt::format(", or {:.4g} in all", weights.total) : "", why));
  }

  void check_odd_proportion(const Window& window, const WindowWeights& weights) {
    const Weighting& usual = run_.profile.weighting;
    // One term of several may have a coefficient that changes as the run goes on.
    if (!weights.one_term && !usual.has_proportion() && !usual.periodic) {
      return run_.findings.add_not_tested("the batches' weights: the loss has several terms, whose coefficients vary");
    }
    exercised();
    // A rank that drops a batch may share its part out among its own others.
    if (window.troubled() && weights.is(Proportion::units_within_rank)) return;
    report_unexplained(window, weights,
                       usual.has_proportion() ? "which are not in the other windows' proportions"
                                              : "which are neither equal nor in proportion to the batches' sizes");
  }

  void check_mean_of_means(const Window& window, const WindowWeights& weights) {
    const auto& batches = window.ranks[0].weights.of_batch;
    const auto [fewest, most] =
        std::ranges::minmax_element(batches, {}, [](const auto& entry) { return entry.second.units; });
    const bool ranks_count_alone = weights.is(Proportion::units_within_rank) && !weights.is(Proportion::samples);
    if (weights.is(Proportion::units) || !(weights.is(Proportion::even) || ranks_count_alone) ||
        nearly_equal(static_cast<double>(fewest->second.units), static_cast<double>(most->second.units),
                     kVisibleUnitDifference * run_.profile.weighting.tolerance))
      return;
    const Location where{fewest->first.first, window.index, fewest->first.second};
    found(kMeanOfMeans, where, window.loss_source(where),
          weights.is(Proportion::even)
              ? fmt::format("the update is a mean of means: a batch of {} has the same weight, {:.4g}, as one of {}",
                            counted(fewest->second.units, "unit"), most->second.weight, most->second.units)
              : "the update is a mean of means: each rank divides by its own units, and the ranks then count alike");
  }

  void check_varying_total(const Window& window, const WindowWeights& weights) {
    if (weights.one_term && weights.batches > 1) {
      exercised();
      return report_unexplained(window, weights, "and the total changes from window to window");
    }
    if (weights.batches > 1) exercised();
    run_.findings.add_not_tested(
        "the size of the loss's weight: it changes from update to update, as under a reward or an annealed "
        "coefficient");
  }

  /// The total that whole windows have must be that of a mean.
  void check_usual_total(const Window& window, const WindowWeights& weights) {
    const double total = weights.total;
    const auto size = static_cast<double>(run_.profile.usual_size);
    const auto ranks = static_cast<double>(run_.survey.replicas());
    // Ranks that have the same batch share its weight.
    const double copies = static_cast<double>(window.ranks.size()) / ranks;
    const double units = weights.units / copies;
    const auto is = [&](double value) { return near(total, value); };
    // A sum over each sample's units, and a mean over the samples, is a mean too.
    if (!weights.one_term || is(1) || (weights.samples > 0 && is(weights.units / weights.samples))) return;
    const double weight = window.ranks[0].weights.of_batch.begin()->second.weight * copies;
    const bool sums_units = is(units) || is(units / size) || is(units / ranks) || is(units / size / ranks);
    const bool summed = is(size) || is(size * ranks) || is(ranks) || sums_units;
    if (summed || is(1 / size) || is(1 / ranks)) {
      total_is_odd_ = true;
      return report(
          summed ? kSummedLoss : kDividedTwice, window,
          fmt::format(
              "the loss is {}: each batch has the weight {:.4g}, and a window {:.4g} in all, where a mean has 1",
              summed ? "summed, not averaged" : "divided twice", weight, total));
    }
    const bool is_coefficient = weights.batches == copies &&
                                (is(kSmallestCoefficient) || total > kSmallestCoefficient) &&
                                total <= kLargestCoefficient;
    // A sum over a constant, such as the longest sequence's length, does not depend on how the window is cut.
    if (is_coefficient || !run_.profile.weighting.total) return;
    total_is_odd_ = true;
    report_unexplained(window, weights, "where a mean has 1");
  }

  /// A window of another size has the usual total, or the usual weight for each batch. One that has lost a batch may
  /// have anything less. One that is heavier for its size is for the check of the sizes.
  void check_other_total(const Evidence& evidence, const WindowWeights& weights) {
    const Window& window = evidence.window;
    const std::optional<double>& total = run_.profile.weighting.total;
    const auto whole = static_cast<double>(run_.profile.usual_size * std::ssize(window.ranks));
    const std::optional<TailSeen>& tail = evidence.rulings.tail;
    if (total && near(weights.total, *total)) return;
    if (has_usual_total(weights) || (total && near(weights.total, *total * weights.batches / whole))) {
      if (!total || !tail || tail->kind != Tail::step || total_is_odd_ || !evidence.before_faults ||
          weights.total > *total)
        return;
      found(kLightTail, window.at(window.ranks[0]), window.ranks[0].batches.back().loss_source(),
            fmt::format("the tail is light: window {} has {} of {} batches and a total weight of {:.3g}", window.index,
                        tail->batches, run_.profile.usual_size, weights.total));
      return;
    }
    const bool may_be_lighter = !window.quiet || !evidence.before_faults;
    const bool is_long = window.ranks[0].size() > run_.profile.usual_size;
    if (!total || !weights.one_term || (may_be_lighter && (weights.total < *total || is_long))) return;
    // Its batches were unscaled by another scale than their own, which scale-follows-policy reports.
    if (window.ranks[0].scale != window.ranks[0].scale_at_start) return;
    report_unexplained(window, weights, fmt::format("where other windows have {:.4g}", *total));
  }

  bool follow_scale_ = weights_follow_the_scale(run_);
  bool total_is_odd_ = false;
};

}  // namespace

std::unique_ptr<Check> check_inferred_weights(const Run& run, std::string_view property) {
  return make_check<InferredWeights>(run, property);
}

}  // namespace misstep::checker

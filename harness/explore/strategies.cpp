#include "harness/explore/strategies.h"

#include <array>
#include <cmath>

#include "harness/explore/planner.h"

namespace misstep::explore {
namespace {

using enum FaultKind;
using Scale = Needs::Scale;

/// A variant gets a minority of a strategy's cases, since the plain form is the one that users meet.
constexpr int kVariantPercent = 25;
/// Most restarts should have a checkpoint to resume from.
constexpr int kPastFirstWindowPercent = 90;
/// Too much for fp16 alone, too much to square in fp32, and near the end of fp32 itself.
constexpr std::array kOverflowFactors{1e3, 1e20, 1e37};
/// From a limit that most batches exceed to one that a clean run just fits in.
constexpr std::int64_t kLeastPercentOfPeak = 70;
constexpr std::int64_t kMostPercentOfPeak = 105;
/// Of a clean run's peak: enough for any one batch's graph, and too little for two.
constexpr double kRoomForOneGraph = 1.25;
/// With no patience to go by, a burst need only outlast a few windows.
constexpr std::int64_t kLongestBlindBurst = 6;
/// Above this, a scale is fewer than 30 doublings from the end of fp32.
constexpr double kHugeScale = 1e30;
/// Longer than a small model's batch, so that the peers do wait, and short enough to cost the search nothing.
constexpr double kStallSeconds = 0.01;
/// More than `two_at_once` has, and few enough that the run usually lives to meet them all.
constexpr std::array<std::int64_t, 2> kScatteredFaults{3, 4};

/// The options of a fault whose strategy does not care about them.
void vary_options(const RunLayout& layout, Fault& fault) {
  if (fault.kind == nan_activation && !layout.modules.empty() && coin_flip()) fault.module = element_of(layout.modules);
  if (fault.kind == grad_overflow && !layout.program && percent(kVariantPercent))
    fault.factor = element_of(kOverflowFactors);
  if (fault.kind == memory_limit)
    fault.of_peak = static_cast<double>(between(kLeastPercentOfPeak, kMostPercentOfPeak)) / 100;
  if (fault.kind == alloc_failure) fault.phase = one_of({Phase::forward, Phase::backward, Phase::update});
  if (fault.kind == degenerate_batch) fault.how = static_cast<Degenerate>(between(0, kNames<Degenerate>.size() - 1));
}

/// A fault whose effect ends with its batch.
FaultKind passing_kind() {
  return one_of({nan_loss, nan_loss, inf_loss, nan_activation, grad_overflow, grad_overflow, nan_grad, inf_grad,
                 alloc_failure, memory_limit, degenerate_batch});
}

/// One that the patience counts, whatever the precision.
FaultKind counted_kind(const Planner& plan) {
  const bool counts_gradients = !plan.layout.scale && !plan.layout.patience_counts_losses;
  return one_of({nan_loss, inf_loss, counts_gradients ? nan_grad : nan_loss});
}

bool no_fault(Planner& /*plan*/) { return true; }

bool bad_loss(Planner& plan) {
  plan.add_anywhere(plan.in_turn({nan_loss, nan_loss, inf_loss}));
  return true;
}

bool bad_gradient(Planner& plan) {
  plan.add_anywhere(plan.in_turn({inf_grad, nan_grad, inf_grad, grad_overflow}));
  return !plan.layout.scale;
}

bool overflow(Planner& plan) {
  plan.add_anywhere(plan.in_turn({grad_overflow, inf_grad, grad_overflow, nan_grad}));
  return plan.layout.scale.has_value();
}

bool bad_activation(Planner& plan) {
  Fault& fault = plan.add_anywhere(nan_activation);
  if (plan.in_turn({false, true})) vary_options(plan.layout, fault);
  return true;
}

bool failed_allocation(Planner& plan) {
  plan.add_anywhere(alloc_failure).phase =
      plan.in_turn({Phase::backward, Phase::forward, Phase::backward, Phase::update, Phase::backward});
  return true;
}

bool tight_memory(Planner& plan) {
  // A dropped loss that keeps its graph needs more memory than any clean batch.
  const bool after_a_skip = plan.in_turn({false, true});
  const std::int64_t window = plan.any_window();
  Fault& limit = plan.add(memory_limit, {.from = plan.batch_in(window)});
  vary_options(plan.layout, limit);
  if (!after_a_skip) return true;
  limit.of_peak = kRoomForOneGraph;
  plan.add_in(nan_loss, window + 1);
  return true;
}

bool extreme_data(Planner& plan) {
  using enum Degenerate;
  plan.add_anywhere(degenerate_batch).how =
      plan.in_turn({no_labels, large, no_labels, no_labels, all_masked, too_short, no_labels, zeros, no_labels});
  return true;
}

/// The run stops when the count exceeds the limit, so a burst of `limit` is the longest that it must survive.
bool burst(Planner& plan) {
  const auto limit = plan.layout.patience;
  const std::int64_t length = limit ? *limit + plan.in_turn({1, 0, 1, -1, 2}) : between(2, kLongestBlindBurst);
  const std::vector<std::int64_t> batches = plan.streak(between(0, 1), std::max<std::int64_t>(length, 1));
  if (batches.empty()) return false;
  plan.add(counted_kind(plan), selection_of(batches));
  if (!limit) return true;
  const std::int64_t excess = std::ssize(batches) - *limit;
  plan.meets(excess > 0 ? Edge::over_patience : excess == 0 ? Edge::at_patience : Edge::under_patience);
  return true;
}

bool two_bursts(Planner& plan) {
  const std::int64_t length = std::max(plan.layout.patience.value_or(2), 1);
  std::vector<std::int64_t> batches = plan.streak(0, length);
  const auto gap = static_cast<std::int64_t>(plan.layout.window_of(batches.back())) + 1;
  const std::vector<std::int64_t> second = plan.streak(gap + 1, between(1, length));
  batches.insert(batches.end(), second.begin(), second.end());
  plan.add(counted_kind(plan), selection_of(batches));
  if (plan.layout.patience == length) plan.meets(Edge::at_patience);
  return !second.empty();
}

bool endless(Planner& plan, FaultKind kind) {
  plan.add(kind, {.from = plan.batch_in(between(0, 1))});
  plan.meets(Edge::endless);
  return true;
}

bool endless_trouble(Planner& plan) { return endless(plan, plan.in_turn({inf_grad, nan_loss, nan_grad, inf_loss})); }

bool scale_floor(Planner& plan) {
  // Each window halves the scale at most.
  if (plan.layout.scale && std::log2(*plan.layout.scale) + 2 <= static_cast<double>(plan.windows()))
    plan.meets(Edge::scale_floor);
  return endless(plan, plan.in_turn({inf_grad, grad_overflow, nan_grad})) && plan.layout.scale;
}

bool growth_step(Planner& plan) {
  const std::int64_t window = plan.window_where(&Span::grows);
  if (window < 0) return false;
  plan.add_in(plan.in_turn({grad_overflow, nan_loss, inf_grad}), window + (percent(kVariantPercent) ? 1 : 0));
  return true;
}

/// A gradient that has vanished never overflows, so nothing but the scaler itself stops the scale's growth.
bool scale_ceiling(Planner& plan) {
  Fault& fault = plan.add(grad_overflow, {});
  fault.rank = {};
  fault.factor = 0;
  plan.meets(Edge::scale_ceiling);
  return !plan.layout.program && plan.layout.scale > kHugeScale && plan.window_where(&Span::grows) >= 0;
}

bool late_gradient(Planner& plan) {
  plan.add_on_one_rank(plan.in_turn({inf_grad, nan_grad})).after_reduce = true;
  return plan.layout.ranks > 1;
}

bool one_rank_bad(Planner& plan) {
  vary_options(plan.layout, plan.add_on_one_rank(plan.in_turn({nan_loss, inf_loss, nan_loss, nan_grad})));
  return plan.layout.ranks > 1;
}

bool one_rank_memory(Planner& plan) {
  Fault& fault = plan.add_on_one_rank(plan.in_turn({alloc_failure, alloc_failure, memory_limit}));
  vary_options(plan.layout, fault);
  fault.phase = plan.in_turn({Phase::forward, Phase::backward, Phase::forward, Phase::update, Phase::backward});
  return plan.layout.ranks > 1;
}

bool one_rank_short(Planner& plan) {
  plan.add_on_one_rank(rank_short);
  return plan.layout.ranks > 1;
}

bool one_rank_astray(Planner& plan) {
  Fault& fault = plan.add_on_one_rank(
      plan.layout.program ? rank_stall : plan.in_turn({rank_drift, rank_kill, rank_drift, rank_stall}));
  if (fault.kind == rank_stall) fault.seconds = kStallSeconds;
  if (fault.kind == rank_drift && plan.layout.scale && coin_flip()) fault.what = Drift::scale;
  return plan.layout.ranks > 1;
}

bool two_at_once(Planner& plan) {
  const std::int64_t window = plan.any_window();
  const Selection batch{{plan.batch_in(window)}};
  vary_options(plan.layout, plan.add(passing_kind(), batch));
  const FaultKind kind = passing_kind();
  const int distance = plan.in_turn({-1, 0, 1});
  vary_options(plan.layout, distance < 0 ? plan.add(kind, batch) : plan.add_in(kind, window + distance));
  return true;
}

bool scatter(Planner& plan) {
  for (std::int64_t left = element_of(kScatteredFaults); left > 0; --left)
    vary_options(plan.layout, plan.add_anywhere(passing_kind()));
  if (plan.layout.ranks > 1 && !plan.layout.program && coin_flip()) plan.add_on_one_rank(rank_short);
  return true;
}

/// It kills every rank, whichever it names.
bool add_restart(Planner& plan, std::int64_t window, During during = During::batch, FaultKind kind = restart) {
  Fault& fault = plan.add_in(kind, window);
  fault.rank = {};
  fault.during = during;
  return plan.layout.resumes_from.has_value();
}

/// In the first window there is no checkpoint yet, and the run only starts again.
bool restart_anywhere(Planner& plan) {
  const std::int64_t later = plan.in_turn({false, true}) ? plan.window_where(&Span::later_epoch) : -1;
  return add_restart(plan, later >= 0 ? later : plan.any_window() + (percent(kPastFirstWindowPercent) ? 1 : 0));
}

bool restart_in_save(Planner& plan) {
  const std::int64_t window = plan.window_where(&Span::saves);
  return window >= 0 && add_restart(plan, window, During::save);
}

bool restart_at_new_scale(Planner& plan) {
  std::int64_t window = plan.in_turn({true, false}) ? plan.window_where(&Span::grows) : -1;
  if (window < 0 || window + 1 == plan.windows()) {
    window = plan.first_resumable() + between(0, 1);
    plan.add_in(grad_overflow, window);
  }
  while (plan.layout.program && window < plan.windows() && !plan.layout.windows[window].saves) ++window;
  return add_restart(plan, window + 1) && plan.layout.scale;
}

bool restart_in_streak(Planner& plan) {
  const std::int64_t first = plan.first_resumable();
  const std::vector<std::int64_t> batches = plan.streak(first, plan.layout.patience.value_or(2) + 1);
  plan.add(counted_kind(plan), selection_of(batches));
  const auto last = static_cast<std::int64_t>(plan.layout.window_of(batches.back()));
  return add_restart(plan, between(first + 1, std::max(last, first + 1)));
}

bool restart_among_faults(Planner& plan) { return scatter(plan) && restart_anywhere(plan); }

bool preemption(Planner& plan) {
  const During during = plan.in_turn({During::batch, During::batch, During::save});
  return add_restart(plan, std::max(plan.any_window(), plan.first_resumable()), during, preempt);
}

/// Mostly late, when there are enough norms to measure it against.
bool spike(Planner& plan) {
  plan.add_in(loss_spike, plan.in_turn({true, true, false})
                              ? plan.windows() - between(1, std::min<std::int64_t>(plan.windows(), 2))
                              : plan.any_window());
  return true;
}

bool bad_metric(Planner& plan) {
  plan.add(plan.in_turn({nan_metric, flat_metric}), {.from = plan.batch_in(between(0, 2))});
  plan.meets(Edge::endless);
  return plan.layout.evaluates;
}

bool one_rank_metric(Planner& plan) {
  plan.add(plan.in_turn({flat_metric, nan_metric}), {.from = plan.batch_in(between(0, 2))}).rank = plan.one_rank();
  return plan.layout.evaluates && plan.layout.ranks > 1;
}

bool endless_lack_of_memory(Planner& plan) {
  // A pass that fails may be split, and an update may not.
  plan.add(alloc_failure, {.from = plan.batch_in(1)}).phase = plan.layout.program ? Phase::forward : Phase::update;
  plan.meets(Edge::endless);
  return true;
}

constexpr std::array kStrategies{
    Strategy{"no fault", {}, no_fault},
    Strategy{"a bad loss", {}, bad_loss},
    Strategy{"a bad gradient without a scaler", {.scale = Scale::none}, bad_gradient},
    Strategy{"an overflow under a scaler", {.scale = Scale::some}, overflow},
    Strategy{"a bad activation", {.batch_norm = true}, bad_activation},
    Strategy{"a failed allocation", {}, failed_allocation},
    Strategy{"extreme data", {}, extreme_data},
    Strategy{"a bad gradient after the reduction", {.several_ranks = true}, late_gradient},
    Strategy{"a bad batch on one rank", {.several_ranks = true}, one_rank_bad},
    Strategy{"one rank out of memory", {.several_ranks = true}, one_rank_memory},
    Strategy{"one rank out of data", {.several_ranks = true}, one_rank_short},
    Strategy{"a burst around the patience", {.streak = true}, burst},
    Strategy{"two bursts", {.streak = true}, two_bursts},
    Strategy{"endless trouble", {.scale = Scale::none, .streak = true}, endless_trouble},
    Strategy{"endless overflows", {.scale = Scale::near_floor, .streak = true}, scale_floor},
    Strategy{"a fault at the scale's growth step", {.scale = Scale::growing}, growth_step},
    Strategy{"a vanished gradient under a huge scale", {.scale = Scale::near_ceiling}, scale_ceiling},
    Strategy{"a restart", {}, restart_anywhere},
    Strategy{"a restart during a save", {}, restart_in_save},
    Strategy{"a restart after the scale has moved", {.scale = Scale::growing}, restart_at_new_scale},
    Strategy{"a restart inside a bad streak", {.scale = Scale::none, .streak = true}, restart_in_streak},
    Strategy{"a memory limit", {}, tight_memory},
    Strategy{"one rank astray", {.several_ranks = true}, one_rank_astray},
    Strategy{"a preemption", {}, preemption},
    Strategy{"a spike", {.spike = true}, spike},
    Strategy{"a bad metric", {.early_stop = true}, bad_metric},
    Strategy{"a bad metric on one rank", {.several_ranks = true, .early_stop = true}, one_rank_metric},
    Strategy{"an endless lack of memory", {.streak = true}, endless_lack_of_memory},
    Strategy{"two faults at once", {}, two_at_once},
    Strategy{"scattered faults", {}, scatter},
    Strategy{"a restart among faults", {}, restart_among_faults},
};

}  // namespace

std::span<const Strategy> strategies() { return kStrategies; }

bool plan_faults(const Strategy& strategy, const RunLayout& layout, std::size_t turn, Case& point) {
  Planner planner(layout, turn, point);
  const std::size_t own = point.faults.size();
  return strategy.plan(planner) && layout.admits(std::span(point.faults).subspan(own));
}

}  // namespace misstep::explore

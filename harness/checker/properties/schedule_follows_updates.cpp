#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <ranges>
#include <utility>

#include "harness/checker/ledger/sketch.h"
#include "harness/checker/property.h"

namespace misstep::checker {
namespace {

using Schedule = OnSkipPolicy::Schedule;

constexpr Cause kScheduleNotAsDeclared{.name = "not-as-declared",
                                       .fix = "change the loop, or what `trainer` declares of the schedule",
                                       .name_in_trainer = "lr"};
constexpr Cause kEveryBatch{"every-batch", "step the scheduler where the optimizer steps", Gravity::choice, "schedule"};
constexpr Cause kAdvancesOnSkip{
    "advances-on-skip",
    "step the scheduler only if the update was applied; under a GradScaler, only if the scale did not fall",
    Gravity::choice, "on_skip.schedule"};
constexpr Cause kScheduleSlipped{.name = "unexplained",
                                 .fix = "step the scheduler once for each update, on every path",
                                 .gravity = Gravity::choice,
                                 .key = "schedule",
                                 .since = 2};
constexpr Cause kEmaStep{.name = "ema",
                         .fix = "update the EMA once after each step that was applied",
                         .gravity = Gravity::choice,
                         .key = "ema",
                         .since = 2};
constexpr Cause kEmaOnSkip{.name = "ema-on-skip",
                           .fix = "update the EMA only if the step was applied",
                           .gravity = Gravity::choice,
                           .key = "ema",
                           .since = 3};
constexpr Cause kPastItsEnd{
    .name = "past-its-end",
    .fix = "give the schedule as many steps as the run takes, in the unit in which it is stepped",
    .gravity = Gravity::choice,
    .since = 3};

constexpr double kRateTolerance = 1e-6;
/// A rate that should be zero may be this much of the base rate.
constexpr double kRateFloor = 1e-12;
constexpr double kEmaRounding = 1e-6;
/// A sampled curve may miss its peak by a step, and a warm-up may count from 0 or from 1.
constexpr double kPeakTolerance = 0.01;
constexpr std::int64_t kWarmupTolerance = 1;
/// A short schedule may end on a few zeros by rounding.
constexpr std::int64_t kIdleUpdates = 8;

class ScheduleFollowsUpdates : public Check {
 public:
  ScheduleFollowsUpdates(const Run& run, std::string_view property) : Check(run, property), steps_(run.policy.ranks) {}

 private:
  void on_window(const Evidence& evidence) override {
    const Window& window = evidence.window;
    poisoned_ = poisoned_ || evidence.harmed_after;
    if (!run_.is_main) return;
    for (const RankWindow& rank : window.ranks) {
      const Ruling& ruling = evidence.ruling(rank);
      if (ruling.action == Action::nothing) continue;
      if (ruling.stepped) run_.calendar != nullptr ? check_rate(evidence, rank) : check_place_in_curve(window, rank);
      if (!evidence.harmed_after && rank.end) check_ema(window, rank, ruling.stepped);
      const bool advances_anyway = run_.known.exhaustive && run_.policy.on_skip.schedule == Schedule::advance;
      if (ruling.stepped || (advances_anyway && ruling.action != Action::discard)) ++steps_[rank.rank];
    }
    if (evidence.rulings.over_skip && !evidence.harmed_before) check_skip(*evidence.rulings.over_skip);
  }

  void on_end() override {
    if (!run_.is_main) return;
    if (run_.policy.ema && !has_ema_ && !run_.profile.has_ema && steps_[0] > 0 && !poisoned_)
      inconclusive("the policy declares an EMA, and the history has none");
    if (run_.known.exhaustive || run_.profile.samples.empty()) return;
    const RateCurve& curve = run_.profile.rates;
    if (curve.pace() == Pace::batch) {
      checks("schedule");
      return report_curve(kEveryBatch, fmt::format("the learning rate moves at every batch, {} times for each update",
                                                   run_.profile.usual_size));
    }
    check_declared_curve(curve);
    if (run_.scenario.faults.empty()) check_horizon(curve);
  }

  void check_horizon(const RateCurve& curve) {
    const std::vector<double> rates = curve.steps();
    const auto negative = std::ranges::find_if(rates, [](double rate) { return rate < 0; });
    const auto last_first = curve.points() | std::views::reverse;
    const std::int64_t idle =
        std::ranges::find_if(last_first, [](const RateCurve::Point& point) { return point.rate != 0; }) -
        last_first.begin();
    if (negative != rates.end()) {
      report_curve(kPastItsEnd,
                   fmt::format("the schedule runs past its end: at its step {} the learning rate is {:.3g}",
                               negative - rates.begin(), *negative));
    } else if (const auto turn = curve.smooth_turn()) {
      report_curve(kPastItsEnd,
                   fmt::format("the schedule runs past its end: the learning rate falls to {:.3g} at its step "
                               "{}, and then rises again",
                               rates[*turn], *turn));
    } else if (curve.moves() && idle >= kIdleUpdates && 2 * idle > std::ssize(curve.points())) {
      report_curve(kPastItsEnd,
                   fmt::format("the schedule runs past its end: the last {} of {} updates had a learning rate of 0",
                               idle, curve.points().size()));
    }
  }

  [[nodiscard]] std::string source() const {
    return run_.clean.schedule_source.empty() && !run_.profile.samples.empty() ? run_.profile.samples[0].step_source
                                                                               : run_.clean.schedule_source;
  }

  void report_curve(const Cause& cause, std::string message) {
    found(cause, run_.profile.samples[0].where, source(), std::move(message));
  }

  void check_rate(const Evidence& evidence, const RankWindow& rank) {
    exercised();
    const bool by_epoch = run_.policy.schedule.every == SchedulePolicy::Every::epoch;
    const std::int64_t step = by_epoch ? run_.calendar->epoch_of(evidence.rulings.declared.last) : steps_[rank.rank];
    const std::int64_t steps = by_epoch ? run_.scenario.workload.epochs : run_.calendar->updates();
    const double declared = scheduled_rate(run_.policy, static_cast<double>(step), static_cast<double>(steps));
    if (std::abs(rank.end->lr - declared) <= kRateTolerance * declared + kRateFloor * run_.policy.optimizer.lr) return;
    found(kScheduleNotAsDeclared, evidence.window.at(rank), "",
          fmt::format("window {} used a learning rate of {:.6g}, and the schedule gives {:.6g} at step {}",
                      evidence.window.index, rank.end->lr, declared, step));
  }

  /// A program's curve is its clean run's. It has gone as far as its applied updates take it, or at most its batches.
  void check_place_in_curve(const Window& window, const RankWindow& rank) {
    if (rank.rank > 0) return;
    exercised();
    const RateCurve& curve = run_.profile.rates;
    const auto& points = curve.points();
    const auto furthest = curve.at(rank.batches.back().number());
    if (curve.pace() != Pace::update || furthest == points.end() || poisoned_ || !rank.applied) return;
    if (run_.survey.metrics_struck > 0) return;  // The rate may follow the metric.
    const auto has_rate = [&](const RateCurve::Point& point) { return point.rate == rank.end->lr; };
    const auto nearest = std::min(furthest, points.begin() + std::min(steps_[0], std::ssize(points)));
    const auto elsewhere = std::ranges::find_if(points, has_rate);
    if (std::any_of(nearest, furthest + 1, has_rate) || elsewhere == points.end()) return;
    found(kScheduleSlipped, window.at(rank), source(),
          fmt::format(
              "the schedule has slipped: window {} used a learning rate of {:.6g}, which the clean run has at its "
              "step {}, and this is step {}",
              window.index, rank.end->lr, elsewhere - points.begin(), steps_[0]));
  }

  void check_skip(const ScheduleOverSkip& seen) {
    const bool may_advance = checks("on_skip.schedule") && run_.policy.on_skip.schedule == Schedule::advance;
    if ((seen.schedule == Schedule::advance) == may_advance) return;
    const std::int64_t window = *seen.skipped.window;
    found(may_advance ? kScheduleNotAsDeclared : kAdvancesOnSkip, seen.skipped, source(),
          may_advance
              ? fmt::format("the schedule held over the skipped window {}, and `advance` is declared", window)
              : fmt::format(
                    "the schedule advances on a skip: window {} was not applied, and the next has a new learning rate",
                    window));
  }

  /// A program does not say how many steps its schedule has, so the curve is held to its shape.
  void check_declared_curve(const RateCurve& curve) {
    const SchedulePolicy& declared = run_.policy.schedule;
    const bool by_epoch = declared.every == SchedulePolicy::Every::epoch;
    const std::vector<double> rates = curve.steps();
    const bool cut = run_.clean.end.cut;
    const bool is_past_peak = !cut || curve.rise() + 1 < std::ssize(rates);
    const auto differs = [&](const std::string& seen, std::string_view key, const auto& value) {
      report_curve(kScheduleNotAsDeclared,
                   fmt::format("the learning rate {}, and `{}` is declared as {}", seen, key, value));
    };
    const bool has_had_steps = by_epoch ? run_.clean.epoch.has_value() : rates.size() > 1;
    if (has_had_steps && checks("schedule.name") && !curve.has_shape(declared.name, cut)) {
      return differs(curve.moves()
                         ? fmt::format("goes from {:.4g} to {:.4g} in another way", rates.front(), rates.back())
                         : fmt::format("stays at {:.4g}", rates[0]),
                     "schedule.name", name_of(declared.name));
    }
    if (curve.moves() && checks("schedule.every") &&
        (by_epoch ? curve.pace() == Pace::update
                  : curve.moves_only_between_epochs() && run_.clean.epoch > run_.profile.usual_size))
      return differs(by_epoch ? "moves at every update" : "moves only between epochs", "schedule.every",
                     name_of(declared.every));
    if (declared.warmup && is_past_peak && checks("schedule.warmup") &&
        std::abs(curve.rise() - *declared.warmup) > kWarmupTolerance)
      differs(fmt::format("rises for {} steps", curve.rise()), "schedule.warmup", *declared.warmup);
    if (is_past_peak && checks("optimizer.lr") &&
        !nearly_equal(std::ranges::max(rates), run_.policy.optimizer.lr, kPeakTolerance))
      differs(fmt::format("is at most {:.4g}", std::ranges::max(rates)), "optimizer.lr", run_.policy.optimizer.lr);
  }

  void check_ema(const Window& window, const RankWindow& rank, bool stepped) {
    const auto& before = rank.before.ema;
    const auto& after = rank.after().ema;
    const history::Summary& weights = rank.after().weights;
    if (!before || !after || (checks("ema") && !run_.policy.ema && run_.known.exhaustive)) return;
    if (!run_.policy.ema) return check_undeclared_ema(window, rank, stepped);
    // PyTorch's AveragedModel begins with a copy of the weights.
    const bool is_first_copy = !std::exchange(has_ema_, true) && !run_.known.exhaustive &&
                               Estimate(weights, kEmaRounding).fits(*after, 1, kEmaRounding);
    const double decay = *run_.policy.ema;
    const bool follows = stepped ? Estimate()
                                       .add(decay, *before, kEmaRounding)
                                       .add(1 - decay, weights, kEmaRounding)
                                       .fits(*after, 1, kEmaRounding)
                                 : before->digest == after->digest;
    if (follows || is_first_copy) return;
    found(kEmaStep, window.at(rank), rank.step_source(),
          stepped ? fmt::format("in window {} the EMA did not take one step toward the new weights", window.index)
                  : fmt::format("the EMA moved in window {}, which was not applied", window.index));
  }

  /// Any decay may be meant, as may steps that are left out, and one that comes before the optimizer's. With several
  /// optimizers, so may another one's pace. But an average that takes in both the old weights and the new has moved
  /// more than once.
  void check_undeclared_ema(const Window& window, const RankWindow& rank, bool stepped) {
    if (run_.clean.optimizers.size() > 1) return;
    // The state is read only after a call of the optimizer, so any other window's move would be laid to the next.
    const bool was_read = rank.rank == 0 && last_read_ + 1 == window.index;
    if (rank.rank == 0) last_read_ = window.index;
    if (was_read && !rank.applied && window.troubled() && rank.before.ema->digest != rank.after().ema->digest) {
      found(kEmaOnSkip, window.at(rank), rank.step_source(),
            fmt::format("the EMA moved in window {}, whose step was skipped", window.index));
    }
    if (!stepped || rank.size() < 2) return;
    const history::Summary& before = *rank.before.ema;
    const history::Summary& after = *rank.after().ema;
    const history::Summary& old_weights = rank.before.weights;
    const history::Summary& new_weights = rank.after().weights;
    const auto fits = [&](double of_old, double of_new) {
      return Estimate()
          .add(1 - of_old - of_new, before, kEmaRounding)
          .add(of_old, old_weights, kEmaRounding)
          .add(of_new, new_weights, kEmaRounding)
          .fits(after, 1, kEmaRounding);
    };
    // The shares are found by least squares, of differences from where the average was.
    const auto dot = [&](const history::Summary& a, const history::Summary& b) {
      double sum = 0;
      for (std::size_t i = 0; i < a.sketch.size(); ++i)
        sum += (a.sketch[i] - before.sketch[i]) * (b.sketch[i] - before.sketch[i]);
      return sum;
    };
    const double old_old = dot(old_weights, old_weights);
    const double old_new = dot(old_weights, new_weights);
    const double new_new = dot(new_weights, new_weights);
    const double toward_old = dot(after, old_weights);
    const double toward_new = dot(after, new_weights);
    if (fits(toward_old / old_old, 0) || fits(0, toward_new / new_new)) return;
    const double determinant = (old_old * new_new) - (old_new * old_new);
    const double of_old = ((toward_old * new_new) - (toward_new * old_new)) / determinant;
    const double of_new = ((toward_new * old_old) - (toward_old * old_new)) / determinant;
    if (!(of_old > 0 && of_new > 0 && fits(of_old, of_new))) return;
    found(kEmaStep, window.at(rank), rank.step_source(),
          fmt::format("the EMA moves more than once for each update: in window {} it went {:.3g} of the way to the old "
                      "weights, and {:.3g} to the new",
                      window.index, of_old, of_new));
  }

  std::vector<std::int64_t> steps_;
  bool poisoned_ = false;  ///< A loop that then rolls back takes its schedule back too.
  bool has_ema_ = false;
  std::int64_t last_read_ = -1;  ///< The last window after which the EMA was.
};

}  // namespace

Property schedule_follows_updates() {
  return {
      "schedule-follows-updates",
      "policy",
      "The learning-rate schedule and the EMA move as declared: once per update (or per epoch), never per batch.",
      "The rate that each update read is compared with the declared curve, or in a script with its clean run's, and "
      "the EMA's sketch with one step toward the new weights. Exercised by any update.",
      "step the schedule and the EMA where the optimizer steps, and only if it did",
      {make_check<ScheduleFollowsUpdates>},
      "an update"};
}

}  // namespace misstep::checker

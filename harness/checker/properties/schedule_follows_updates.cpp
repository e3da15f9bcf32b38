#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <numbers>

#include "harness/checker/property.h"
#include "harness/checker/sketch.h"

namespace misstep::checker {
namespace {

/// From 1 at the start of a stretch down to 0 at its end.
double fade(double done, double length) {
  return done >= length ? 0 : std::pow(std::cos(std::numbers::pi / 2 * done / length), 2);
}

double declared_lr(const Policy& policy, double step, double steps) {
  using enum SchedulePolicy::Name;
  const SchedulePolicy& schedule = policy.schedule;
  const double lr = policy.optimizer.lr;
  const double usual_rise = schedule.name == warmup ? steps : schedule.name == one_cycle ? 0.3 * steps : 0;
  const double rise = schedule.warmup ? static_cast<double>(*schedule.warmup) : usual_rise;
  if (schedule.name == constant) return lr;
  if (schedule.name == one_cycle) {
    return step < rise - 1 ? std::lerp(lr, lr / 25, fade(step, rise - 1))
                           : std::lerp(lr / 25 / 1e4, lr, step == rise - 1 ? 1 : fade(step - (rise - 1), steps - rise));
  }
  if (step < rise) return lr * (step + 1) / rise;
  return schedule.name == warmup ? lr : lr * fade(step - rise, steps - rise);
}

class ScheduleFollowsUpdates : public Check {
 public:
  explicit ScheduleFollowsUpdates(const Run& run) : Check(run), steps_(run.policy.ranks) {}

  void on_window(const Evidence& evidence) override {
    for (const RankWindow& rank : evidence.window.ranks) {
      const Ruling& ruling = evidence.ruling(rank);
      if (ruling.action == Action::nothing) continue;
      if (ruling.stepped) check_lr(evidence, rank);
      if (run_.policy.ema && !evidence.window.poisoned_after()) check_ema(evidence.window, rank, ruling.stepped);
      const bool advances_anyway = run_.policy.on_skip.schedule == OnSkipPolicy::Schedule::advance;
      if (ruling.stepped || (advances_anyway && ruling.action != Action::discard)) ++steps_[rank.rank];
    }
  }

 private:
  void check_lr(const Evidence& evidence, const RankWindow& rank) {
    exercised();
    const bool by_epoch = run_.policy.schedule.every == SchedulePolicy::Every::epoch;
    const std::int64_t step = by_epoch ? run_.calendar.epoch_of(evidence.rulings.declared.last) : steps_[rank.rank];
    const std::int64_t steps = by_epoch ? run_.scenario.workload.epochs : run_.calendar.updates();
    const double declared = declared_lr(run_.policy, static_cast<double>(step), static_cast<double>(steps));
    if (std::abs(rank.end->lr - declared) <= 1e-6 * declared + 1e-12 * run_.policy.optimizer.lr) return;
    violated("lr", evidence.window.at(rank),
             fmt::format("window {} used a learning rate of {:.6g}, and the schedule gives {:.6g} at step {}",
                         evidence.window.index, rank.end->lr, declared, step));
  }

  void check_ema(const Window& window, const RankWindow& rank, bool stepped) {
    constexpr double kRounding = 1e-6;
    const auto& before = rank.before.ema;
    const auto& after = rank.after().ema;
    if (!before || !after) return inconclusive("the policy declares an EMA, and the history has none");
    const double decay = *run_.policy.ema;
    const bool follows = stepped ? Estimate()
                                       .add(decay, *before, kRounding)
                                       .add(1 - decay, rank.after().weights, kRounding)
                                       .fits(*after, 1, kRounding)
                                 : before->digest == after->digest;
    if (follows) return;
    violated("ema", window.at(rank),
             stepped ? fmt::format("in window {} the EMA did not take one step toward the new weights", window.index)
                     : fmt::format("the EMA moved in window {}, which was not applied", window.index));
  }

  std::vector<std::int64_t> steps_;
};

}  // namespace

Property schedule_follows_updates() {
  return {"schedule-follows-updates",
          "policy",
          "The learning-rate schedule and the EMA move as declared: once per update (or per epoch), never per batch.",
          "The rate that each update read is compared with the declared curve, and the EMA's sketch with one step "
          "toward the new weights. Exercised by any update.",
          "step the schedule and the EMA where the optimizer steps, and only if it did",
          make_check<ScheduleFollowsUpdates>};
}

}  // namespace misstep::checker

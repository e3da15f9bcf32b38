#include "harness/checker/policy/rate_curve.h"

#include <algorithm>
#include <cmath>
#include <functional>
#include <numbers>
#include <span>
#include <utility>

#include "harness/checker/ledger/sketch.h"

namespace misstep::checker {
namespace {

constexpr std::size_t kMostPoints = 4096;
/// A rate may be held in fp32, and a step of a long warm-up is a small difference between two.
constexpr double kSlopeTolerance = 1e-3;
/// A cosine of three steps bends half as much beside its lowest point as at it, and a longer one more.
constexpr double kEvenBend = 0.4;
// PyTorch's OneCycleLR, by default.
constexpr double kOneCycleRise = 0.3;
constexpr double kOneCycleStart = 25;
constexpr double kOneCycleEnd = 1e4;

/// From 1 at the start of a stretch down to 0 at its end.
double fade(double done, double length) {
  return done >= length ? 0 : std::pow(std::cos(std::numbers::pi / 2 * done / length), 2);
}

/// The second step over the first: 1 on a straight line, and more on a cosine. Nothing if there are too few.
std::optional<double> acceleration(std::span<const double> rates) {
  return rates.size() > 2 ? std::optional((rates[2] - rates[1]) / (rates[1] - rates[0])) : std::nullopt;
}

}  // namespace

void RateCurve::add(const Window& window) {
  const RankWindow& rank = window.ranks[0];
  // A loop may set the rate anywhere in a window, once.
  std::int64_t changes = 0;
  for (const BatchRecord& batch : rank.batches) {
    const auto before = std::exchange(rate_at_last_batch_, batch.batch.lr);
    changes += before && before != batch.batch.lr && !batch.first_of_epoch ? 1 : 0;
  }
  if (!rank.end) return;
  const Point point{rank.batches.back().number(), rank.end->lr, rank.applied, rank.batches.back().batch.epoch};
  if (rank.applied && window.quiet) {
    windows_with_changes_ += changes > 1 ? 1 : 0;
    // Where the outer loop counts updates, as in `for step: for micro_batch`, every window looks like an epoch.
    const bool is_own_epoch = rank.batches.front().first_of_epoch && rank.batches.back().last_of_epoch;
    if (last_was_quiet_update_ && points_.size() < kMostPoints && (is_own_epoch || points_.back().epoch == point.epoch))
      changes_within_epochs_ += points_.back().rate != point.rate ? 1 : 0;
  }
  last_was_quiet_update_ = rank.applied && window.quiet;
  if (points_.size() < kMostPoints) points_.push_back(point);
}

Pace RateCurve::pace() const {
  return windows_with_changes_ > 1 ? Pace::batch : changes_within_epochs_ > 1 ? Pace::update : Pace::slower;
}

std::vector<RateCurve::Point>::const_iterator RateCurve::at(std::int64_t batch) const {
  return std::ranges::lower_bound(points_, batch, {}, &Point::batch);
}

bool RateCurve::moves() const {
  return std::ranges::adjacent_find(points_, std::not_equal_to(), &Point::rate) != points_.end();
}

std::vector<double> RateCurve::steps() const {
  const bool by_epoch = moves_only_between_epochs();
  std::vector<double> rates;
  for (std::size_t i = 0; i < points_.size(); ++i) {
    const bool same_step = i > 0 && points_[i - 1].rate == points_[i].rate &&
                           (by_epoch ? points_[i - 1].epoch == points_[i].epoch : !points_[i - 1].applied);
    if (!same_step) rates.push_back(points_[i].rate);
  }
  return rates;
}

std::int64_t RateCurve::rise() const {
  const std::vector<double> rates = steps();
  return std::ranges::max_element(rates) - rates.begin();
}

std::optional<std::size_t> RateCurve::smooth_turn() const {
  const std::vector<double> rates = steps();
  const auto bend = [&](std::size_t at) { return rates[at - 1] - (2 * rates[at]) + rates[at + 1]; };
  for (std::size_t at = 2; at + 2 < rates.size(); ++at) {
    if (rates[at] >= rates[at - 1] || rates[at] > rates[at + 1]) continue;
    const auto [least, most] = std::minmax({bend(at - 1), bend(at), bend(at + 1)});
    if (least > kEvenBend * most) return at;
  }
  return std::nullopt;
}

bool RateCurve::has_shape(SchedulePolicy::Name name, bool cut) const {
  using enum SchedulePolicy::Name;
  if (name == constant || !moves()) return (name == constant) != moves();
  const std::vector<double> rates = steps();
  const auto peak = std::ranges::max_element(rates);
  const std::span rising(rates.begin(), peak + 1);
  std::span falling(peak, rates.end());
  if (std::ranges::adjacent_find(rising, std::greater_equal()) != rising.end()) return false;
  const bool is_straight = nearly_equal(acceleration(rising).value_or(1), 1, kSlopeTolerance);
  if (name == warmup) return is_straight && std::ranges::min(falling) == *peak;

  // The last step of a warm-up and the first of the decay may both be at the peak.
  if (falling.size() > 1 && falling[1] == *peak) falling = falling.subspan(1);
  const bool falls_as_cosine = falling.size() > 1
                                   ? falling[1] < *peak && std::ranges::is_sorted(falling, std::greater()) &&
                                         acceleration(falling).value_or(2) > 1 + kSlopeTolerance
                                   : cut;
  return falls_as_cosine &&
         (name == cosine ? is_straight : rising.size() > 1 && acceleration(rising).value_or(2) > 1 + kSlopeTolerance);
}

double scheduled_rate(const Policy& policy, double step, double steps) {
  using enum SchedulePolicy::Name;
  const SchedulePolicy& schedule = policy.schedule;
  const double lr = policy.optimizer.lr;
  const double usual_rise = schedule.name == warmup ? steps : schedule.name == one_cycle ? kOneCycleRise * steps : 0;
  const double rise = schedule.warmup ? static_cast<double>(*schedule.warmup) : usual_rise;
  if (schedule.name == constant) return lr;
  if (schedule.name == one_cycle) {
    return step < rise - 1 ? std::lerp(lr, lr / kOneCycleStart, fade(step, rise - 1))
                           : std::lerp(lr / kOneCycleStart / kOneCycleEnd, lr,
                                       step == rise - 1 ? 1 : fade(step - (rise - 1), steps - rise));
  }
  if (step < rise) return lr * (step + 1) / rise;
  return schedule.name == warmup ? lr : lr * fade(step - rise, steps - rise);
}

}  // namespace misstep::checker

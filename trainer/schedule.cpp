#include "trainer/schedule.h"

#include <algorithm>
#include <cmath>
#include <numbers>

namespace misstep {
namespace {

/// The defaults of torch.optim.lr_scheduler.OneCycleLR: pct_start, div_factor and final_div_factor.
constexpr double kOneCycleRise = 0.3;
constexpr double kOneCycleStartDivisor = 25;
constexpr double kOneCycleFinalDivisor = 1e4;

/// Half a cosine wave from `from` to `to`, `done` of `span` along.
double anneal(double from, double to, double done, double span) {
  const double fraction = span > 0 ? std::min(done / span, 1.0) : 1.0;
  return to + (from - to) * (1 + std::cos(std::numbers::pi * fraction)) / 2;
}

}  // namespace

double schedule_factor(const SchedulePolicy& schedule, std::int64_t step, std::int64_t steps) {
  const auto now = static_cast<double>(step);
  const auto total = static_cast<double>(steps);
  const auto warmup_or = [&](double usual) { return schedule.warmup ? static_cast<double>(*schedule.warmup) : usual; };
  switch (schedule.name) {
    case SchedulePolicy::Name::constant:
      break;
    case SchedulePolicy::Name::warmup:
      return now < warmup_or(total) ? (now + 1) / warmup_or(total) : 1;
    case SchedulePolicy::Name::cosine: {
      const double rise = warmup_or(0);
      return now < rise ? (now + 1) / rise : anneal(1, 0, now - rise, total - rise);
    }
    case SchedulePolicy::Name::one_cycle: {
      const double peak = warmup_or(kOneCycleRise * total) - 1;
      if (now <= peak) return anneal(1 / kOneCycleStartDivisor, 1, now, peak);
      return anneal(1, 1 / (kOneCycleStartDivisor * kOneCycleFinalDivisor), now - peak, total - 1 - peak);
    }
  }
  return 1;
}

}  // namespace misstep

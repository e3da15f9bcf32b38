#include "trainer/schedule.h"

#include <algorithm>
#include <cmath>
#include <numbers>

namespace misstep {
namespace {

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
      // The curve of torch.optim.lr_scheduler.OneCycleLR, with its default divisors.
      const double peak = warmup_or(0.3 * total) - 1;
      return now <= peak ? anneal(1 / 25.0, 1, now, peak) : anneal(1, 1 / 25e4, now - peak, total - 1 - peak);
    }
  }
  return 1;
}

}  // namespace misstep

#include "harness/explore/generator.h"

#include <rapidcheck.h>

#include <utility>

#include "harness/explore/draw.h"
#include "harness/explore/strategies.h"

namespace misstep::explore {
namespace {

/// A draw fails where its values do not fit the written keys, or leave no room for its strategy.
constexpr std::uint64_t kDrawsPerCase = 12;
/// A second run doubles a case's cost, and case 0 has shown that the subject repeats itself without faults.
constexpr int kRerunPercent = 5;

}  // namespace

Generator::Generator(const Space& space, std::optional<RunLayout> measured)
    : space_(space), measured_(std::move(measured)) {
  for (const Strategy& strategy : strategies()) {
    if (draw(strategy, 0, Reach::other_runs)) strategies_.push_back(&strategy);
  }
}

Case Generator::clean_case() { return {.rerun = true, .strategy = "no fault, run twice"}; }

Case Generator::at(std::size_t number) const {
  const std::vector<Fault>& own = space_.scenario().faults;
  if (number == 0 || strategies_.empty()) return clean_case();
  if (number == 1 && !own.empty()) return {.faults = own, .rerun = true, .strategy = "the scenario's own faults"};
  const std::size_t place = number - (own.empty() ? 1 : 2);
  const std::size_t turn = place / strategies_.size();
  const Strategy& strategy = *strategies_[place % strategies_.size()];
  // The run that the user wrote comes first. Its own faults may hide others, by ending the run, so they join only some.
  const Reach reach = turn % 2 == 1              ? Reach::other_runs
                      : turn > 0 && !own.empty() ? Reach::same_shape
                                                 : Reach::open_keys;
  std::optional<Case> point = draw(strategy, turn, reach);
  if (!point) point = draw(strategy, turn, Reach::other_runs);
  return point ? *point : *draw(strategy, 0, Reach::other_runs);
}

std::optional<Case> Generator::without_faults(std::size_t number) const {
  return draw(strategies().front(), number, Reach::open_keys);
}

std::optional<RunLayout> Generator::layout_of(const Case& point) const {
  if (measured_) return measured_->windows.empty() ? std::nullopt : measured_;
  const auto scenario = space_.scenario_of({.settings = point.settings});
  return scenario ? std::optional(planned_layout(*scenario)) : std::nullopt;
}

std::optional<Case> Generator::draw(const Strategy& strategy, std::size_t turn, Reach reach) const {
  const auto generator = rc::gen::exec([&]() -> std::optional<Case> {
    Case point{.rerun = percent(kRerunPercent), .strategy = std::string(strategy.name)};
    if (!measured_) point.settings = draw_settings(space_, strategy.needs, reach);
    if (reach == Reach::same_shape) point.faults = space_.scenario().faults;
    const auto layout = layout_of(point);
    if (!layout || !plan_faults(strategy, *layout, turn, point)) return std::nullopt;
    const bool is_new = !point.settings.empty() || !point.faults.empty();
    return is_new && space_.scenario_of(point) ? std::optional(point) : std::nullopt;
  });
  const auto strategy_number = static_cast<std::uint64_t>(&strategy - strategies().data());
  for (std::uint64_t attempt = 0; attempt < kDrawsPerCase; ++attempt) {
    const rc::Random random(rc::Random::Key{space_.scenario().seed, strategy_number, turn, attempt});
    if (auto point = generator(random, rc::kNominalSize).value()) return point;
  }
  return std::nullopt;
}

}  // namespace misstep::explore

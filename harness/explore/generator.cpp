#include "harness/explore/generator.h"

#include <rapidcheck.h>

#include <utility>

#include "harness/explore/aims.h"
#include "harness/explore/draw.h"

namespace misstep::explore {
namespace {

/// A draw fails where its values do not fit the written keys, or leave no room for its aim.
constexpr std::uint64_t kDrawsPerCase = 12;
/// A second run doubles a case's cost, and case 0 has shown that the subject repeats itself without faults.
constexpr int kRerunPercent = 5;

}  // namespace

Generator::Generator(const Space& space, std::optional<Terrain> measured)
    : space_(space), measured_(std::move(measured)) {
  for (const Aim& aim : aims()) {
    if (draw(aim, 0, Reach::other_runs)) aims_.push_back(&aim);
  }
}

Case Generator::clean_case() { return {.rerun = true, .aim = "no fault, run twice"}; }

Case Generator::at(std::size_t number) const {
  const std::vector<Fault>& own = space_.scenario().faults;
  if (number == 0 || aims_.empty()) return clean_case();
  if (number == 1 && !own.empty()) return {.faults = own, .rerun = true, .aim = "the scenario's own faults"};
  const std::size_t place = number - (own.empty() ? 1 : 2);
  const std::size_t turn = place / aims_.size();
  const Aim& aim = *aims_[place % aims_.size()];
  // The run that the user wrote comes first. Its own faults may hide others, by ending the run, so they join only some.
  const Reach reach = turn % 2 == 1              ? Reach::other_runs
                      : turn > 0 && !own.empty() ? Reach::same_shape
                                                 : Reach::open_keys;
  std::optional<Case> point = draw(aim, turn, reach);
  if (!point) point = draw(aim, turn, Reach::other_runs);
  return point ? *point : *draw(aim, 0, Reach::other_runs);
}

std::optional<Case> Generator::without_faults(std::size_t number) const {
  return draw(aims().front(), number, Reach::open_keys);
}

std::optional<Terrain> Generator::terrain_of(const Case& point) const {
  if (measured_) return measured_->windows.empty() ? std::nullopt : measured_;
  const auto scenario = space_.scenario_of({.settings = point.settings});
  return scenario ? std::optional(planned_terrain(*scenario)) : std::nullopt;
}

std::optional<Case> Generator::draw(const Aim& aim, std::size_t turn, Reach reach) const {
  const auto generator = rc::gen::exec([&]() -> std::optional<Case> {
    Case point{.rerun = percent(kRerunPercent), .aim = std::string(aim.name)};
    if (!measured_) point.settings = draw_settings(space_, aim.needs, reach);
    if (reach == Reach::same_shape) point.faults = space_.scenario().faults;
    const auto terrain = terrain_of(point);
    if (!terrain || !plan_faults(aim, *terrain, turn, point)) return std::nullopt;
    const bool is_new = !point.settings.empty() || !point.faults.empty();
    return is_new && space_.scenario_of(point) ? std::optional(point) : std::nullopt;
  });
  const auto aim_number = static_cast<std::uint64_t>(&aim - aims().data());
  for (std::uint64_t attempt = 0; attempt < kDrawsPerCase; ++attempt) {
    const rc::Random random(rc::Random::Key{space_.scenario().seed, aim_number, turn, attempt});
    if (auto point = generator(random, rc::kNominalSize).value()) return point;
  }
  return std::nullopt;
}

}  // namespace misstep::explore

#include "harness/checker/property.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <utility>

namespace misstep::checker {

// Each is defined in its own file under properties/.
Property accumulation_exact();
Property batch_used_once();
Property schedule_follows_updates();
Property scale_follows_policy();
Property patience_exact();
Property skip_is_noop();
Property state_finite();
Property recovers();
Property memory_released();
Property ranks_agree();
Property ranks_distinct();
Property no_deadlock();
Property rerun_identical();
Property resume_identical();
Property nan_only_when_injected();
Property parameters_learn();
Property modes_consistent();
Property data_covered();
Property checkpoint_kept();

std::span<const Property> properties() {
  static const std::array kProperties{
      accumulation_exact(),   batch_used_once(),  schedule_follows_updates(),
      scale_follows_policy(), patience_exact(),   skip_is_noop(),
      state_finite(),         recovers(),         memory_released(),
      ranks_agree(),          ranks_distinct(),   no_deadlock(),
      rerun_identical(),      resume_identical(), nan_only_when_injected(),
      parameters_learn(),     modes_consistent(), data_covered(),
      checkpoint_kept(),
  };
  return kProperties;
}

bool Evidence::is_common_update() const {
  return std::ranges::all_of(window.ranks, [&](const RankWindow& rank) {
    return ruling(rank).action == Action::apply && ruling(rank).stepped && !rank.scale_drifted &&
           rank.scale == window.ranks[0].scale;
  });
}

void Check::see(const Evidence& evidence) {
  on_window(evidence);
  evidence_ += std::exchange(is_evidence_, false) ? 1 : 0;
}

void Check::finish() {
  on_end();
  run_.findings.add_evidence(property_, evidence_);
}

void Check::found(const Cause& cause, const Location& where, const std::string& source, std::string message) {
  run_.findings.add(property_, cause, where, source, std::move(message));
}

bool Check::checks(std::string_view key) {
  if (!run_.known.declares(key)) return false;
  if (!run_.known.exhaustive) run_.findings.add_checked_key(key.substr(0, key.find('.')));
  return true;
}

bool Check::admit(const Window& window, const RankWindow& rank) {
  const std::optional<std::int64_t>& broken_at = rank.weights.composition.broken_at;
  if (broken_at && rank.gradient->held.finite() && (run_.known.exhaustive || window.quiet)) {
    inconclusive(fmt::format("the gradient changed in a way that the ledger cannot follow, at {}{}",
                             describe({rank.rank, window.index, broken_at}),
                             rank.step_source().empty() ? "" : ", before the step at " + rank.step_source()));
  }
  return rank.weights.measured;
}

std::string describe(const Location& where) {
  std::vector<std::string> parts;
  if (where.rank) parts.push_back(fmt::format("rank {}", *where.rank));
  if (where.window) parts.push_back(fmt::format("window {}", *where.window));
  if (where.batch) parts.push_back(fmt::format("batch {}", *where.batch));
  return fmt::format("{}", fmt::join(parts, ", "));
}

}  // namespace misstep::checker

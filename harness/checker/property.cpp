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

std::span<const Property> properties() {
  static const std::array kProperties{
      accumulation_exact(),   batch_used_once(),  schedule_follows_updates(),
      scale_follows_policy(), patience_exact(),   skip_is_noop(),
      state_finite(),         recovers(),         memory_released(),
      ranks_agree(),          ranks_distinct(),   no_deadlock(),
      rerun_identical(),      resume_identical(), nan_only_when_injected(),
  };
  return kProperties;
}

bool Evidence::is_common_update() const {
  return std::ranges::all_of(window.ranks, [&](const RankWindow& rank) {
    return ruling(rank).action == Action::apply && ruling(rank).stepped && !rank.scale_drifted() &&
           rank.scale() == window.ranks[0].scale();
  });
}

void Check::violated(std::string_view cause, const Location& where, std::string message) {
  const auto [entry, is_new] = finding_of_cause_.emplace(cause, findings_.size());
  if (is_new) {
    findings_.push_back({.message = std::move(message), .where = where, .cause = std::string(cause)});
  } else {
    ++findings_[entry->second].occurrences;
  }
}

void Check::inconclusive(std::string why) {
  if (doubt_.empty()) doubt_ = std::move(why);
}

bool Check::admit(const Ledger& ledger) {
  if (ledger.broken) {
    inconclusive("the gradient changed in a way that the ledger cannot follow, at " + describe(*ledger.broken));
    return false;
  }
  exercised();
  return true;
}

void Check::report(std::string_view property, Result& result) const {
  const Verdict verdict = !findings_.empty() ? Verdict::violated
                          : !doubt_.empty()  ? Verdict::inconclusive
                          : exercised_       ? Verdict::held
                                             : Verdict::not_exercised;
  result.properties.push_back({std::string(property), verdict, doubt_});
  for (const Finding& finding : findings_) result.findings.emplace_back(finding).property = property;
}

std::string describe(const Location& where) {
  std::vector<std::string> parts;
  if (where.rank) parts.push_back(fmt::format("rank {}", *where.rank));
  if (where.window) parts.push_back(fmt::format("window {}", *where.window));
  if (where.batch) parts.push_back(fmt::format("batch {}", *where.batch));
  return fmt::format("{}", fmt::join(parts, ", "));
}

}  // namespace misstep::checker

#include "reports/coverage.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <utility>

#include "harness/checker/description.h"
#include "harness/checker/property.h"
#include "harness/support/text.h"

namespace misstep::reports {
namespace {

const checker::Property& property_named(std::string_view name) {
  return *std::ranges::find(checker::properties(), name, &checker::Property::name);
}

/// A warning leaves its property held, and is no clean bill.
bool is_verified(const Result& result, const PropertyResult& property) {
  return property.verdict == Verdict::held &&
         std::ranges::count(result.findings, property.name, &Finding::property) == 0;
}

/// A result that has only what all of the report's have in common.
Result over_all_cases(const Report& report) {
  Result all;
  bool is_first = true;
  for (const Entry& entry : report.entries) {
    const Result& result = entry.result;
    if (!result.outcome) continue;
    if (std::exchange(is_first, false)) {
      all = {.outcome = result.outcome, .unchecked_keys = result.unchecked_keys};
      for (const PropertyResult& property : result.properties) all.properties.push_back({property.name});
    }
    for (std::size_t i = 0; i < all.properties.size(); ++i) {
      PropertyResult& total = all.properties[i];
      const Verdict verdict = result.properties[i].verdict;
      // All cases share one rerun.
      const std::int64_t evidence = result.properties[i].evidence;
      total.evidence = total.name == "rerun-identical" ? std::max(total.evidence, evidence) : total.evidence + evidence;
      if (verdict != Verdict::not_exercised &&
          (total.verdict == Verdict::not_exercised || total.verdict == Verdict::held))
        total.verdict = verdict;
    }
    std::ranges::copy(result.findings, std::back_inserter(all.findings));
    std::ranges::copy_if(result.not_tested, std::back_inserter(all.not_tested),
                         [&](const std::string& what) { return std::ranges::count(all.not_tested, what) == 0; });
    std::erase_if(all.unchecked_keys,
                  [&](const std::string& key) { return std::ranges::count(result.unchecked_keys, key) == 0; });
  }
  return all;
}

}  // namespace

std::string evidence_text(const PropertyResult& property) {
  return counted(property.evidence, property_named(property.name).unit);
}

std::vector<PropertyResult> evidence_of(const Result& result) {
  std::vector<PropertyResult> held;
  std::ranges::copy_if(result.properties, std::back_inserter(held),
                       [&](const PropertyResult& property) { return is_verified(result, property); });
  return held;
}

std::vector<PropertyResult> evidence_of(const Report& report) { return evidence_of(over_all_cases(report)); }

std::vector<std::string> not_tested_in(const Result& result) {
  std::vector<std::pair<std::string_view, std::vector<std::string>>> by_need;
  for (const PropertyResult& property : result.properties) {
    const bool has_finding = std::ranges::count(result.findings, property.name, &Finding::property) > 0;
    if (property.verdict != Verdict::not_exercised || has_finding || !result.outcome) continue;
    const std::string_view needs = property_named(property.name).needs;
    auto group = std::ranges::find(by_need, needs, &decltype(by_need)::value_type::first);
    if (group == by_need.end()) group = by_need.insert(group, {needs, {}});
    group->second.push_back(property.name);
  }
  std::vector<std::string> all;
  all.reserve(by_need.size());
  for (const auto& [needs, names] : by_need)
    all.push_back(fmt::format("{}: that takes {}", fmt::join(names, ", "), needs));
  if (!result.unchecked_keys.empty())
    all.push_back(
        fmt::format("the declared `{}`: nothing that happened bore on it", fmt::join(result.unchecked_keys, "`, `")));
  // A result that was read from a report has all of the above among its own.
  std::ranges::copy_if(result.not_tested, std::back_inserter(all),
                       [&](const std::string& what) { return std::ranges::count(all, what) == 0; });
  return all;
}

std::vector<std::string> not_tested_in(const Report& report, const checker::CleanRun& clean) {
  std::vector<std::string> all = not_tested_in(over_all_cases(report));
  for (const Entry& entry : report.entries) {
    if (entry.scenario.program.shorten && entry.result.status == Status::skipped && !entry.result.problems.empty())
      all.push_back(fmt::format("the case {}: {}", entry.scenario.name, entry.result.problems.front()));
  }
  std::ranges::move(checker::out_of_reach(clean), std::back_inserter(all));
  return all;
}

std::string tell_coverage(const std::vector<PropertyResult>& held, const std::vector<std::string>& not_tested) {
  constexpr std::size_t kIndent = 14;
  constexpr char kUnbroken = '~';  // Stands for a space at which no line may end.
  std::vector<std::string> parts;
  parts.reserve(held.size());
  for (const PropertyResult& property : held) {
    parts.push_back(fmt::format("{} ({})", property.name, evidence_text(property)));
    std::ranges::replace(parts.back(), ' ', kUnbroken);
  }
  std::string text =
      held.empty() ? "" : fmt::format("  held:       {}\n", wrapped(fmt::to_string(fmt::join(parts, ", ")), kIndent));
  std::ranges::replace(text, kUnbroken, ' ');
  for (const std::string& what : not_tested)
    text +=
        fmt::format("  {:<12}{}\n", &what == not_tested.data() ? "not tested:" : "", wrapped(printable(what), kIndent));
  return text;
}

}  // namespace misstep::reports

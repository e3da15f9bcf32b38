#include "harness/checker/findings.h"

#include <fmt/format.h>

#include <algorithm>
#include <tuple>

#include "harness/checker/property.h"

namespace misstep::checker {

namespace {

/// That catalogue brought to programs what was found in the built-in trainer from the start.
constexpr int kCatalogueOfOneChecker = 2;
constexpr int kCatalogueOfShortening = 3;

}  // namespace

Severity Findings::severity_of(std::string_view property, const Cause& cause) const {
  // Shortening may have made the mistake.
  if (policy_.scenario.program.shorten) return Severity::warning;
  if (cause.gravity == Gravity::harm || policy_.declares(cause.key)) return Severity::error;
  const bool is_expected = std::ranges::count(policy_.scenario.expect.violated, property) > 0;
  return cause.gravity == Gravity::choice_unless_expected && is_expected ? Severity::error : Severity::warning;
}

const history::Ignore* Findings::ignore_for(std::string_view property, std::string_view source) const {
  const auto found = std::ranges::find_if(
      ignores_, [&](const history::Ignore& ignore) { return ignore.property == property && ignore.source == source; });
  return found != ignores_.end() ? &*found : nullptr;
}

void Findings::add(std::string_view property, const Cause& cause, const Location& where, const std::string& source,
                   std::string message) {
  const std::string_view name =
      policy_.exhaustive && !cause.name_in_trainer.empty() ? cause.name_in_trainer : cause.name;
  const Severity severity = severity_of(property, cause);
  if (policy_.scenario.program.shorten) message += " (seen with shortened epochs)";
  const int in_any_run = policy_.exhaustive && cause.since <= kCatalogueOfOneChecker ? 1 : cause.since;
  const int since = policy_.scenario.program.shorten ? std::max(in_any_run, kCatalogueOfShortening) : in_any_run;
  auto [line, library] = split_source(source);
  std::vector<Finding>& kept = ignore_for(property, line) != nullptr ? ignored_ : findings_;
  const auto earlier = std::ranges::find_if(kept, [&](const Finding& other) {
    return other.property == property && other.cause == name && other.severity == severity;
  });
  if (earlier == kept.end()) {
    kept.push_back({.property = std::string(property),
                    .severity = severity,
                    .message = std::move(message),
                    .where = where,
                    .cause = std::string(name),
                    .source = std::move(line),
                    .fix = std::string(policy_.exhaustive ? "" : cause.fix),
                    .since = since,
                    .library = std::move(library)});
  } else if (policy_.exhaustive || (earlier->where.batch != where.batch && earlier->where.rank == where.rank)) {
    ++earlier->occurrences;
  }
}

void Findings::add_evidence(std::string_view property, std::int64_t count) {
  std::int64_t& most = evidence_[std::string(property)];
  most = std::max(most, count);
}

void Findings::add_not_tested(std::string what) {
  if (std::ranges::count(not_tested_, what) == 0) not_tested_.push_back(std::move(what));
}

bool Findings::has_error(std::string_view property) const {
  return std::ranges::any_of(findings_, [&](const Finding& finding) {
    return finding.property == property && finding.severity == Severity::error;
  });
}

void Findings::report(Result& result) const {
  for (const Property& property : properties()) {
    const auto doubt = doubts_.find(property.name);
    const auto evidence = evidence_.find(property.name);
    // A property whose violation was set aside has not held.
    const bool was_excused = std::ranges::any_of(ignored_, [&](const Finding& finding) {
      return finding.property == property.name && finding.severity == Severity::error;
    });
    const std::int64_t count = evidence != evidence_.end() && !was_excused ? evidence->second : 0;
    const Verdict verdict = has_error(property.name) ? Verdict::violated
                            : doubt != doubts_.end() ? Verdict::inconclusive
                            : count > 0              ? Verdict::held
                                                     : Verdict::not_exercised;
    result.properties.push_back(
        {std::string(property.name), verdict, verdict == Verdict::inconclusive ? doubt->second : "", count});
  }
  result.findings = findings_;
  std::ranges::stable_sort(result.findings, {}, [](const Finding& finding) {
    return std::tuple(finding.severity, std::ranges::find(properties(), finding.property, &Property::name));
  });
  result.not_tested = not_tested_;
  for (const Finding& finding : ignored_) {
    result.notes.push_back(fmt::format("{}[{}] `{}` at {} is ignored: {}", name_of(finding.severity), finding.property,
                                       finding.cause, finding.source,
                                       ignore_for(finding.property, finding.source)->reason));
  }
  for (const std::string& key : policy_.scenario.program.declared) {
    const bool is_plain = key.find('.') == std::string::npos && key != "preset" && key != "ranks" && key != "precision";
    if (is_plain && !checked_keys_.contains(key) && std::ranges::count(result.unchecked_keys, key) == 0)
      result.unchecked_keys.push_back(key);
  }
}

}  // namespace misstep::checker

#include "harness/cli/tolerance.h"

#include <fmt/format.h>

#include <algorithm>
#include <set>
#include <utility>

#include "harness/checker/harm.h"
#include "harness/cli/suite_options.h"
#include "harness/support/text.h"

namespace misstep::cli {
namespace {

constexpr std::uintmax_t kLargestBaseline = 1U << 30U;

std::string text_at(const Node& node, const char* key) {
  const Node* member = node.find(key);
  return member != nullptr && member->is<std::string>() ? std::get<std::string>(member->value) : "";
}

const std::vector<Node>& items_at(const Node& node, const char* key) {
  static const std::vector<Node> kNone;
  const Node* member = node.find(key);
  return member != nullptr ? member->children : kNone;
}

/// Lines and batch numbers move with every edit, so they are no part of a finding's identity.
bool has_finding(const Node& entry, const Finding& finding) {
  return std::ranges::any_of(items_at(entry, "findings"), [&](const Node& old) {
    const std::string cause = text_at(old, "cause");
    return text_at(old, "property") == finding.property && (cause.empty() || cause == finding.cause) &&
           (text_at(old, "severity") == "error" || finding.severity == Severity::warning);
  });
}

/// Whether `old` is an error that has been repaired, and was worse than `finding` and in the way of it.
bool has_hidden(const Node& old, const Finding& finding, const Result& result) {
  const std::string property = text_at(old, "property");
  const std::string cause = text_at(old, "cause");
  const checker::Harm harm = checker::harm_of(property, cause);
  const bool is_still_there = std::ranges::any_of(result.findings, [&](const Finding& other) {
    return other.property == property && (cause.empty() || other.cause == cause) && other.severity == Severity::error;
  });
  if (text_at(old, "severity") != "error" || !harm.hides || is_still_there) return false;
  const Node* window = old.find("window");
  const bool comes_later = window != nullptr && window->is<std::uint64_t>() && finding.where.window &&
                           std::cmp_greater_equal(*finding.where.window, std::get<std::uint64_t>(window->value));
  return comes_later && (finding.severity == Severity::warning ||
                         checker::harm_of(finding.property, finding.cause).stake > harm.stake);
}

/// The property of what hid the finding in one of these entries, if anything did.
std::string hider_of(const Finding& finding, const Result& result, const std::vector<const Node*>& entries) {
  for (const Node* entry : entries) {
    for (const Node& old : items_at(*entry, "findings")) {
      if (has_hidden(old, finding, result)) return text_at(old, "property");
    }
  }
  return "";
}

bool has_problem(const Node& entry, const std::string& problem) {
  return std::ranges::any_of(items_at(entry, "problems"), [&](const Node& old) {
    return old.is<std::string>() && std::get<std::string>(old.value) == problem;
  });
}

}  // namespace

void Tolerance::declare(Arguments& arguments) {
  arguments.flag("--strict", strict_, "Fail on warnings too");
  arguments.option("--baseline", "FILE", baseline_path_, "Fail only on what is new against this earlier report");
}

void Tolerance::load_baseline() {
  if (!baseline_path_) return;
  const Place place{"--baseline " + shell_word(*baseline_path_)};
  baseline_ = parse_document(read_text_file(*baseline_path_, place, kLargestBaseline), *baseline_path_);
  const Node* format = baseline_.find("format");
  if (baseline_.find("scenarios") == nullptr || format == nullptr || !format->is<std::uint64_t>()) {
    throw InputError(place, "this is not a report", "make one with --report FILE");
  }
  if (std::get<std::uint64_t>(format->value) > reports::kFormat)
    throw InputError(format->place, "this report needs a later misstep");
}

std::vector<const Node*> Tolerance::entries_like(const Result& result, bool by_kind) const {
  std::set<std::string> kinds;
  for (const FaultResult& fault : result.faults) kinds.emplace(name_of(fault.kind));
  std::vector<const Node*> entries;
  for (const Node& entry : items_at(baseline_, "scenarios")) {
    const auto is_here = [&](const Node& fault) { return kinds.contains(text_at(fault, "kind")); };
    if (by_kind ? std::ranges::all_of(items_at(entry, "faults"), is_here) : text_at(entry, "name") == result.name)
      entries.push_back(&entry);
  }
  return entries;
}

void Tolerance::apply(Result& result, bool by_kind) const {
  const std::vector<const Node*> entries = entries_like(result, by_kind);
  const auto in_any = [&](const auto& holds) {
    return std::ranges::any_of(entries, [&](const Node* entry) { return holds(*entry); });
  };
  const Node* catalogue = baseline_.find("catalogue");
  const std::uint64_t its_catalogue =
      catalogue != nullptr && catalogue->is<std::uint64_t>() ? std::get<std::uint64_t>(catalogue->value) : 1;
  int faults_since = 1;
  for (const FaultResult& fault : result.faults)
    faults_since = std::max(faults_since, kFaultCatalogue[static_cast<std::size_t>(fault.kind)].since);
  for (Finding& finding : result.findings) {
    const bool is_predated = !entries.empty() && std::cmp_greater(std::max(finding.since, faults_since), its_catalogue);
    finding.known = is_predated || in_any([&](const Node& entry) { return has_finding(entry, finding); });
    if (!finding.known) finding.hidden_by = hider_of(finding, result, entries);
    finding.known = finding.known || !finding.hidden_by.empty();
    if (is_predated)
      result.notes.push_back(fmt::format("the baseline is older than the check that found this {}: {}",
                                         name_of(finding.severity), finding.message));
  }

  if (result.status == Status::failed && !entries.empty()) {
    const bool has_new_error = std::ranges::any_of(
        result.findings, [](const Finding& finding) { return finding.severity == Severity::error && !finding.known; });
    std::erase_if(result.problems, [&](const std::string& problem) {
      const bool is_doubt = std::ranges::count(result.doubts, problem) > 0;
      return !is_doubt && !has_new_error && (problem.ends_with(" was violated") || in_any([&](const Node& entry) {
                                               return has_problem(entry, problem);
                                             }));
    });
    if (result.problems == result.doubts) result.status = result.doubts.empty() ? Status::passed : Status::inconclusive;
  }
  for (const Finding& finding : result.findings) {
    if (!strict_ || finding.severity != Severity::warning || finding.known) continue;
    result.status = Status::failed;
    result.problems.push_back(finding.property + " has a warning, and --strict was given");
  }
}

std::string Tolerance::as_typed() const {
  return std::string(strict_ ? " --strict" : "") + (baseline_path_ ? " --baseline " + path_word(*baseline_path_) : "");
}

}  // namespace misstep::cli

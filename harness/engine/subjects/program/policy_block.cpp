#include "harness/engine/subjects/program/policy_block.h"

#include <algorithm>
#include <deque>
#include <set>

#include "harness/checker/checker.h"
#include "harness/scenario/inheritance.h"
#include "harness/scenario/scenario_json.h"
#include "harness/scenario/validation.h"

namespace misstep::engine::program {
namespace {

using Block = std::map<std::string, std::string>;
using Candidates = std::map<std::string, std::deque<std::string>>;

/// A value must explain every case in which its question arose. But each case shows only one side of a patience.
Candidates gather_candidates(std::span<const Judged> cases) {
  Candidates all;
  for (const Judged& judged : cases) {
    for (const auto& [key, values] : judged.result.inferred) {
      if (judged.record->scenario.program.declares(key.substr(0, key.find('.')))) continue;
      const auto [known, is_new] = all.try_emplace(key);
      for (const std::string& value : values) {
        if ((is_new || key == "patience") && std::ranges::count(known->second, value) == 0)
          known->second.push_back(value);
      }
      if (key != "patience")
        std::erase_if(known->second, [&](const std::string& value) { return std::ranges::count(values, value) == 0; });
    }
  }
  std::erase_if(all, [](const auto& entry) { return entry.second.empty(); });
  return all;
}

bool explains(const Block& block, const Judged& judged, const checker::CleanRun& clean) {
  const std::string source = "the inferred policy";
  Node document = parse_document(to_json(judged.record->scenario), source, /*has_lines=*/false);
  for (const auto& [key, value] : block)
    merge_at(document, "trainer." + key, {source}, parse_document(value, source, /*has_lines=*/false));
  Scenario scenario;
  try {
    scenario = read_scenario(document);
    check_scenario(scenario, document, checker::property_names());
  } catch (const InputError&) {
    return false;  // No scenario can say that, as with a momentum of 1.
  }
  const Result again = checker::check(scenario, judged.record->history, &clean);
  const auto is_new = [&](const Finding& finding) {
    return finding.severity == Severity::error && std::ranges::none_of(judged.result.findings, [&](const Finding& old) {
             return old.severity == Severity::error && old.property == finding.property && old.cause == finding.cause;
           });
  };
  return std::ranges::none_of(again.findings, is_new) && again.doubts.size() <= judged.result.doubts.size();
}

/// The key without which the case is explained or, failing that, one that fails by itself.
std::string key_to_blame(const Block& block, const Judged& judged, const checker::CleanRun& clean) {
  // A patience is the least certain, and the one that other keys bear on.
  std::vector<std::string> keys;
  for (const auto& [key, value] : block) keys.insert(key == "patience" ? keys.begin() : keys.end(), key);
  for (const std::string& key : keys) {
    Block rest = block;
    rest.erase(key);
    if (explains(rest, judged, clean)) return key;
  }
  const auto alone = std::ranges::find_if(
      keys, [&](const std::string& key) { return !explains({{key, block.at(key)}}, judged, clean); });
  return alone != keys.end() ? *alone : keys.front();
}

}  // namespace

Block agree_on_policy(std::span<const Judged> cases, const checker::CleanRun& clean) {
  Candidates candidates = gather_candidates(cases);
  Block block;
  // Round and round the cases, until one block has explained them all in a row.
  for (std::size_t index = 0, explained = 0; explained < cases.size();) {
    block.clear();
    for (const auto& [key, values] : candidates) block[key] = values.front();
    if (block.empty() || !cases[index].result.outcome || explains(block, cases[index], clean)) {
      index = (index + 1) % cases.size();
      ++explained;
      continue;
    }
    const auto blamed = candidates.find(key_to_blame(block, cases[index], clean));
    blamed->second.pop_front();
    if (blamed->second.empty()) candidates.erase(blamed);
    explained = 0;
  }
  return block;
}

}  // namespace misstep::engine::program

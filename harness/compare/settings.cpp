#include "harness/compare/settings.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <nlohmann/json.hpp>
#include <string>
#include <utility>

#include "harness/scenario/scenario_json.h"
#include "harness/support/text.h"

namespace misstep::compare {
namespace {

using Json = nlohmann::ordered_json;
using Values = std::vector<std::pair<std::string, std::string>>;

std::string plain(const Json& value) {
  return value.is_string() ? value.get<std::string>() : value.is_null() ? "none" : value.dump();
}

/// Such as "nan_loss batch=[5]": the kind, and the keys that are not at their defaults.
std::string describe_fault(const Json& fault) {
  Scenario bare;
  bare.faults.push_back({*from_name<FaultKind>(plain(fault["kind"]))});
  const Json defaults = Json::parse(to_json(bare))["faults"][0];
  std::string text = plain(fault["kind"]);
  for (const auto& [key, value] : fault.items()) {
    if (value == defaults[key]) continue;
    text += fmt::format(" {}={}", key, plain(value.is_array() && value.size() == 1 ? value[0] : value));
  }
  return text;
}

void flatten(const Json& value, const std::string& path, Values& values) {
  if (value.is_object()) {
    for (const auto& [key, member] : value.items())
      flatten(member, path.empty() ? key : fmt::format("{}.{}", path, key), values);
  } else if (path == "faults" || path == "command") {
    std::vector<std::string> parts;
    for (const Json& item : value) parts.push_back(path == "faults" ? describe_fault(item) : shell_word(plain(item)));
    values.emplace_back(path, parts.empty() ? "none" : fmt::to_string(fmt::join(parts, path == "faults" ? "; " : " ")));
  } else {
    values.emplace_back(path, plain(value));
  }
}

Values values_of(const Scenario& scenario, bool any_fp16) {
  Json json = Json::parse(to_json(scenario));
  for (const char* key : std::array{"name", "about", "tags", "expect", "timeout", "rerun"}) json.erase(key);
  if (!any_fp16 && json.contains("trainer")) json["trainer"].erase("scaler");
  Values values;
  flatten(json, "", values);
  return values;
}

}  // namespace

std::vector<Setting> differing_settings(std::span<const Subject> subjects) {
  const bool any_fp16 = std::ranges::any_of(
      subjects, [](const Subject& subject) { return subject.scenario.trainer.precision == Precision::fp16; });
  std::vector<Setting> all;
  for (std::size_t i = 0; i < subjects.size(); ++i) {
    for (auto& [key, value] : values_of(subjects[i].scenario, any_fp16)) {
      auto found = std::ranges::find(all, key, &Setting::key);
      if (found == all.end()) found = all.insert(found, {key, std::vector<std::string>(subjects.size(), "none")});
      found->values[i] = std::move(value);
    }
  }
  std::erase_if(all, [](const Setting& setting) {
    return std::ranges::count(setting.values, setting.values.front()) == std::ssize(setting.values);
  });
  return all;
}

}  // namespace misstep::compare

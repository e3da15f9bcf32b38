#include "reports/policy.h"

#include <fmt/format.h>

#include <algorithm>
#include <nlohmann/json.hpp>

#include "harness/scenario/scenario_json.h"

namespace misstep::reports {
namespace {

using OrderedJson = nlohmann::ordered_json;

/// In the order in which the docs have the keys.
OrderedJson nested(const PolicyBlock& policy) {
  OrderedJson given = OrderedJson::object();
  for (const auto& [path, value] : policy) {
    std::string pointer = "/" + path;
    std::ranges::replace(pointer, '.', '/');
    given[OrderedJson::json_pointer(pointer)] = OrderedJson::parse(value);
  }
  OrderedJson ordered = OrderedJson::object();
  const OrderedJson every_key = OrderedJson::parse(to_json(Policy{}));
  for (const auto& [key, value] : every_key.items()) {
    if (given.contains(key)) ordered[key] = given[key];
  }
  return ordered;
}

}  // namespace

std::string nested_json(const PolicyBlock& policy) { return nested(policy).dump(); }

std::string trainer_block(const PolicyBlock& policy, std::size_t indent) {
  constexpr std::size_t kColumns = 100;
  const std::string margin(indent, ' ');
  std::string text = margin + "\"trainer\": {";
  std::size_t column = kColumns;
  const OrderedJson keys = nested(policy);
  for (const auto& [key, value] : keys.items()) {
    const std::string member = fmt::format("\"{}\": {},", key, value.dump());
    const bool fits = column + 1 + member.size() <= kColumns;
    text += fits ? fmt::format(" {}", member) : fmt::format("\n  {}{}", margin, member);
    column = (fits ? column + 1 : indent + 2) + member.size();
  }
  text.back() = '}';
  return text + '\n';
}

std::string policy_json(const Entry& entry) {
  if (entry.stored_policy) return *entry.stored_policy;
  PolicyBlock likeliest;
  for (const auto& [path, values] : entry.result.inferred) likeliest[path] = values.front();
  const OrderedJson inferred = nested(likeliest);
  const OrderedJson declared = OrderedJson::parse(to_json(entry.scenario)).at("trainer");
  OrderedJson all = OrderedJson::parse(to_json(Policy{}));
  for (const auto& [key, value] : all.items()) {
    value = declared.contains(key)   ? OrderedJson{{"value", declared[key]}, {"source", "declared"}}
            : inferred.contains(key) ? OrderedJson{{"value", inferred[key]}, {"source", "inferred"}}
                                     : OrderedJson{{"value", nullptr}, {"source", "unknown"}};
  }
  return all.dump();
}

}  // namespace misstep::reports

#pragma once

#include <limits>
#include <nlohmann/json.hpp>
#include <optional>
#include <stdexcept>
#include <string>
#include <string_view>
#include <type_traits>
#include <vector>

#include "harness/support/names.h"

namespace misstep::capsule {

using Json = nlohmann::json;

/// Throws std::runtime_error unless the text is an object. Copying or printing a deep one would overflow the stack.
inline Json parse_object(std::string_view text) {
  constexpr int kMaxDepth = 32;
  const auto shallow = [](int depth, Json::parse_event_t /*event*/, Json& /*value*/) {
    if (depth > kMaxDepth) throw std::runtime_error("is nested too deeply");
    return true;
  };
  Json json = Json::parse(text, shallow, /*allow_exceptions=*/false);
  if (!json.is_object()) throw std::runtime_error("is not a JSON object");
  return json;
}

/// Nothing if it is of another type. A double may be "nan", "inf" or "-inf".
template <typename Value>
std::optional<Value> value_of(const Json& json) {
  if constexpr (NamedEnum<Value>) {
    return json.is_string() ? from_name<Value>(json.get<std::string>()) : std::nullopt;
  } else if constexpr (std::is_same_v<Value, std::string>) {
    return json.is_string() ? std::optional(json.get<std::string>()) : std::nullopt;
  } else if constexpr (std::is_same_v<Value, bool>) {
    return json.is_boolean() ? std::optional(json.get<bool>()) : std::nullopt;
  } else if constexpr (std::is_integral_v<Value>) {
    return json.is_number_integer() ? std::optional(json.get<Value>()) : std::nullopt;
  } else {
    constexpr double kInfinity = std::numeric_limits<double>::infinity();
    if (json == "nan") return std::numeric_limits<double>::quiet_NaN();
    if (json == "inf" || json == "-inf") return json == "inf" ? kInfinity : -kInfinity;
    return json.is_number() ? std::optional(json.get<double>()) : std::nullopt;
  }
}

/// Null if `object` is none, or has no such key.
inline const Json& member(const Json& object, std::string_view key) {
  static const Json absent;
  const auto found = object.find(key);
  return found != object.end() ? *found : absent;
}

template <typename Value>
std::optional<Value> get(const Json& object, std::string_view key) {
  return value_of<Value>(member(object, key));
}

/// The items of a list that are of that type.
template <typename Value>
std::vector<Value> get_list(const Json& object, std::string_view key) {
  std::vector<Value> values;
  for (const Json& item : member(object, key)) {
    if (auto value = value_of<Value>(item)) values.push_back(*std::move(value));
  }
  return values;
}

}  // namespace misstep::capsule

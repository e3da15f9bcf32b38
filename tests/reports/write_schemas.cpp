// Writes the JSON Schemas of scenarios and histories from the lists of keys that their readers use:
//   build/tests/write_schemas docs/schemas

#include <algorithm>
#include <cfloat>
#include <filesystem>
#include <fstream>
#include <iostream>
#include <nlohmann/json.hpp>
#include <string>
#include <type_traits>
#include <utility>

#include "harness/checker/checker.h"
#include "harness/history/fields.h"
#include "harness/scenario/defects.h"
#include "harness/scenario/schema.h"
#include "harness/support/text.h"
#include "trainer/presets.h"

namespace misstep {
namespace {

using Json = nlohmann::ordered_json;

template <typename Value>
constexpr bool kIsOptional = false;
template <typename Value>
constexpr bool kIsOptional<std::optional<Value>> = true;

Json reference(const std::string& name) { return {{"$ref", "#/$defs/" + name}}; }
Json one_of_names(const std::vector<std::string>& names) { return {{"enum", names}}; }
Json list_of(const Json& item) { return {{"type", "array"}, {"items", item}}; }

Json or_null(Json schema) {
  if (schema.contains("enum")) {
    schema["enum"].push_back(nullptr);
  } else if (schema.contains("type")) {
    schema["type"] = Json::array({schema["type"], "null"});
  } else {
    schema = {{"anyOf", Json::array({schema, {{"type", "null"}}})}};
  }
  return schema;
}

template <typename Value>
Json plain_schema() {
  if constexpr (NamedEnum<Value>) {
    return one_of_names(strings_of(kNames<Value>));
  } else {
    static_assert(std::is_same_v<Value, bool> || std::is_same_v<Value, std::string>);
    return {{"type", std::is_same_v<Value, bool> ? "boolean" : "string"}};
  }
}

/// Collects the keys of one object of a scenario.
struct ScenarioKeys {
  Json keys = Json::object();

  template <typename Value>
  void operator()(std::string_view key, Value& /*value*/, const schema::Range& range = {}) {
    keys[key] = of<Value>(range);
  }

  [[nodiscard]] Json object() const {
    return {{"type", "object"},
            {"properties", keys},
            {"patternProperties", {{R"(^(\$schema|\$comment|_comment|//)$)", true}}},
            {"additionalProperties", false}};
  }

  template <typename Value>
  static Json of(const schema::Range& range = {}) {
    if constexpr (kIsOptional<Value>) {
      return or_null(of<typename Value::value_type>(range));
    } else if constexpr (NamedEnum<Value> || std::is_same_v<Value, bool> || std::is_same_v<Value, std::string>) {
      return plain_schema<Value>();
    } else if constexpr (std::is_arithmetic_v<Value>) {
      return number(std::is_integral_v<Value>, range);
    } else if constexpr (std::is_same_v<Value, ByteCount> || std::is_same_v<Value, Selection>) {
      return reference(std::is_same_v<Value, ByteCount> ? "bytes" : "selection");
    } else if constexpr (std::is_same_v<Value, Fault>) {
      return reference("fault");
    } else if constexpr (std::ranges::range<Value>) {
      Json list = list_of(of<typename Value::value_type>(range));
      if constexpr (requires { std::tuple_size<Value>::value; }) list["minItems"] = list["maxItems"] = Value{}.size();
      return list;
    } else {
      ScenarioKeys inner;
      Value value;
      if (std::is_same_v<Value, Policy>) inner.keys["preset"] = one_of_names(names_in(presets()));
      schema::fields(inner, value);
      return inner.object();
    }
  }

  static Json number(bool whole, const schema::Range& range) {
    const auto bound = [](double value) {
      return value == std::floor(value) && value <= 1e15 ? Json(static_cast<std::int64_t>(value)) : Json(value);
    };
    Json number{{"type", whole ? "integer" : "number"}};
    if (range.low > -DBL_MAX) number[range.open_low ? "exclusiveMinimum" : "minimum"] = bound(range.low);
    if (range.high < DBL_MAX) number[range.open_high ? "exclusiveMaximum" : "maximum"] = bound(range.high);
    return number;
  }
};

Json fault_schema() {
  Json kinds = Json::array();
  for (const std::string_view name : kNames<FaultKind>) {
    Fault fault{*from_name<FaultKind>(name)};
    ScenarioKeys keys;
    schema::fields(keys, fault);
    keys.keys.erase("kind");
    keys.keys["kind"] = true;
    kinds.push_back({{"if", {{"properties", {{"kind", {{"const", name}}}}}}}, {"then", keys.object()}});
  }
  return {{"type", "object"},
          {"required", {"kind"}},
          {"properties", {{"kind", plain_schema<FaultKind>()}}},
          {"allOf", kinds}};
}

Json scenario_schema() {
  Json schema = Json::parse(R"({
    "$schema": "https://json-schema.org/draft/2020-12/schema",
    "title": "misstep scenario",
    "description": "A scenario file in its plain form. docs/reference.md describes each key."})");
  schema.update(ScenarioKeys::of<Scenario>());
  Json& keys = schema["properties"];
  keys["format"] = {{"const", kScenarioFormat}};
  keys["defect"] = or_null(one_of_names(names_in(kDefectCatalogue)));
  for (const char* key : {"violated", "warned"})
    keys["expect"]["properties"][key]["items"] = one_of_names(checker::property_names());
  keys["workload"]["properties"]["label"]["type"].push_back("integer");
  // The loader resolves these two before the reader sees the file.
  keys["extends"] = plain_schema<std::string>();
  keys["matrix"] =
      Json::parse(R"({"type": ["object", "null"], "additionalProperties": {"type": "array", "minItems": 1}})");
  schema["$defs"] = Json::parse(R"({
    "count": {"type": "integer", "minimum": 0},
    "bytes": {"type": ["integer", "string"], "minimum": 1, "pattern": "^ *[0-9.]+([eE][0-9]+)? *(B|kB|[KMGT]i?B)? *$"},
    "selection": {"anyOf": [
      {"$ref": "#/$defs/count"},
      {"type": "array", "items": {"$ref": "#/$defs/count"}, "minItems": 1},
      {"type": "object", "additionalProperties": false,
       "properties": {"from": {"$ref": "#/$defs/count"}, "to": {"type": ["integer", "null"], "minimum": 0}}},
      {"const": "all"}]}})");
  schema["$defs"]["fault"] = fault_schema();
  return schema;
}

/// Collects the keys of one object of a history. Its reader passes over unknown keys, so the schema allows them.
struct HistoryKeys {
  Json object{{"type", "object"}, {"required", Json::array()}, {"properties", Json::object()}};

  template <typename Value>
  void operator()(std::string_view key, Value& /*value*/) {
    object["properties"][key] = of<Value>();
    if (!kIsOptional<Value> && !std::is_same_v<Value, history::Sketch>) object["required"].push_back(key);
  }

  template <typename Struct>
  static Json of_struct() {
    HistoryKeys keys;
    Struct value;
    history::fields(keys, value);
    return keys.object;
  }

  template <typename Value>
  static Json of() {
    if constexpr (kIsOptional<Value>) {
      return or_null(of<typename Value::value_type>());
    } else if constexpr (std::is_same_v<Value, double> || std::is_same_v<Value, std::int64_t>) {
      return reference(std::is_same_v<Value, double> ? "number" : "count");
    } else if constexpr (std::is_same_v<Value, history::Summary> || std::is_same_v<Value, history::State>) {
      return reference(std::is_same_v<Value, history::State> ? "state" : "summary");
    } else if constexpr (NamedEnum<Value> || std::is_same_v<Value, bool> || std::is_same_v<Value, std::string>) {
      return plain_schema<Value>();
    } else if constexpr (std::ranges::range<Value>) {
      Json list = list_of(of<typename Value::value_type>());
      if constexpr (std::is_same_v<Value, history::Sketch>) list["minItems"] = list["maxItems"] = Value{}.size();
      return list;
    } else {
      return of_struct<Value>();
    }
  }
};

template <std::size_t... Index>
Json history_schema(std::index_sequence<Index...> /*events*/) {
  Json schema = Json::parse(R"({
    "$schema": "https://json-schema.org/draft/2020-12/schema",
    "title": "A line of a misstep history",
    "description": "The first line is the header, and each other line an event. docs/formats.md describes each key.",
    "type": "object",
    "required": ["type"],
    "properties": {"type": {"type": "string"}},
    "if": {"properties": {"type": {"const": "history"}}},
    "then": {"$ref": "#/$defs/header"},
    "else": {"required": ["rank"], "properties": {"rank": {"$ref": "#/$defs/count"}}, "allOf": []},
    "$defs": {
      "count": {"type": "integer", "minimum": 0},
      "number": {"type": ["number", "string"], "pattern": "^(nan|inf|-inf)$"},
      "header": {
        "required": ["format", "scenario"],
        "properties": {
          "format": {},
          "torch": {"type": ["string", "null"]},
          "standard_case": {"type": "boolean"},
          "gave_up": {"type": "string"},
          "framework": {"type": "string"},
          "uncompiled": {"type": "string"},
          "scenario": {"type": "object", "description": "As scenario.schema.json, without extends or matrix."}}}}})");
  schema["$defs"]["header"]["properties"]["format"] = {
      {"type", "integer"}, {"minimum", 1}, {"maximum", history::kFormat}};
  schema["$defs"]["header"]["properties"]["ignores"] = list_of(HistoryKeys::of_struct<history::Ignore>());
  schema["$defs"]["summary"] = HistoryKeys::of_struct<history::Summary>();
  schema["$defs"]["state"] = HistoryKeys::of_struct<history::State>();
  const auto add = [&](std::string_view type, const Json& keys) {
    schema["else"]["allOf"].push_back({{"if", {{"properties", {{"type", {{"const", type}}}}}}}, {"then", keys}});
  };
  add("run", {{"required", {"role", "scenario"}},
              {"properties", {{"role", plain_schema<history::Role>()}, {"scenario", {{"type", "object"}}}}}});
  (add(history::kEventTypes[Index], HistoryKeys::of_struct<std::variant_alternative_t<Index, history::Event>>()), ...);
  return schema;
}

/// Whatever fits on a line stays on one, which makes the files a fifth as long.
std::string laid_out(const Json& value, std::size_t indent) {
  constexpr std::size_t kColumns = 100;
  if (indent + value.dump().size() <= kColumns || !value.is_structured() || (value.is_array() && value[0].is_string()))
    return value.dump();
  std::string text;
  for (const auto& [key, member] : value.items()) {
    text += (text.empty() ? "\n" : ",\n") + std::string(indent + 2, ' ');
    text += (value.is_object() ? Json(key).dump() + ": " : "") + laid_out(member, indent + 2);
  }
  text += '\n' + std::string(indent, ' ');
  return value.is_object() ? '{' + text + '}' : '[' + text + ']';
}

bool write(const std::filesystem::path& path, const Json& schema) {
  return static_cast<bool>(std::ofstream(path) << laid_out(schema, 0) << '\n' << std::flush);
}

}  // namespace
}  // namespace misstep

int main(int count, char** values) {
  using namespace misstep;
  const std::filesystem::path folder = count == 2 ? values[1] : "";
  const auto events = std::make_index_sequence<std::variant_size_v<history::Event>>();
  if (count == 2 && write(folder / "scenario.schema.json", scenario_schema()) &&
      write(folder / "history.schema.json", history_schema(events))) {
    return 0;
  }
  std::cerr << "usage: write_schemas FOLDER, which must exist\n";
  return 2;
}

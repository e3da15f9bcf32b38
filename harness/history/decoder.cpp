#include <fmt/format.h>

#include <algorithm>
#include <charconv>
#include <cmath>
#include <nlohmann/json.hpp>
#include <stdexcept>
#include <utility>

#include "harness/history/codec.h"
#include "harness/history/fields.h"

namespace misstep::history {
namespace {

using Json = nlohmann::json;

Json parse(std::string_view line) {
  const auto refuse_deep_nesting = [](int depth, Json::parse_event_t /*event*/, Json& /*value*/) {
    return depth <= 64 ? true : throw std::runtime_error("this line is nested too deeply");
  };
  // The callback slows the parser down, and only a line with many brackets can need it.
  const bool may_be_deep = std::ranges::count_if(line, [](char c) { return c == '[' || c == '{'; }) > 64;
  Json json = Json::parse(line, may_be_deep ? Json::parser_callback_t(refuse_deep_nesting) : nullptr, false);
  if (!json.is_object()) throw std::runtime_error("this line is not a JSON object; it may be cut off");
  return json;
}

struct Decoder {
  const Json& object;

  void operator()(const char* key, Sketch& sketch) const {
    if (!object.contains(key)) return;
    const Json& slots = at(key, &Json::is_array, "a list");
    if (slots.size() != sketch.size()) refuse(key, "a list of 32 numbers");
    for (std::size_t i = 0; i < sketch.size(); ++i) sketch[i] = number(key, slots[i]);
  }
  void operator()(const char* key, double& value) const {
    value = number(key, at(key, &Json::is_primitive, "a number"));
  }
  void operator()(const char* key, bool& value) const { at(key, &Json::is_boolean, "true or false").get_to(value); }
  void operator()(const char* key, std::string& value) const { at(key, &Json::is_string, "a string").get_to(value); }
  void operator()(const char* key, std::int64_t& value) const {
    const auto count = at(key, &Json::is_number_unsigned, "a whole number").get<std::uint64_t>();
    if (count > std::uint64_t{1} << 53) refuse(key, "a smaller number");
    value = static_cast<std::int64_t>(count);
  }

  template <NamedEnum Enum>
  void operator()(const char* key, Enum& value) const {
    const auto named = from_name<Enum>(at(key, &Json::is_string, "a string").template get_ref<const std::string&>());
    if (!named) refuse(key, "a name that this release knows");
    value = *named;
  }

  template <typename Value>
  void operator()(const char* key, std::optional<Value>& value) const {
    if (object.contains(key) && !object[key].is_null()) (*this)(key, value.emplace());
  }

  template <typename Item>
  void operator()(const char* key, std::vector<Item>& items) const {
    for (const Json& item : at(key, &Json::is_array, "a list")) {
      const Json alone = Json::object({{key, item}});
      Decoder{alone}(key, items.emplace_back());
    }
  }

  template <typename Struct>
  void operator()(const char* key, Struct& value) const {
    Decoder inner{at(key, &Json::is_object, "an object")};
    fields(inner, value);
  }

  const Json& at(const char* key, bool (Json::*is_right)() const noexcept, const char* wanted) const {
    const auto found = object.find(key);
    if (found == object.end()) throw std::runtime_error(fmt::format("\"{}\" is missing", key));
    if (!((*found).*is_right)()) refuse(key, wanted);
    return *found;
  }

  static double number(const char* key, const Json& value) {
    if (value.is_number()) return value.get<double>();
    if (value == "nan") return std::nan("");
    if (value != "inf" && value != "-inf") refuse(key, "a number");
    return value == "inf" ? HUGE_VAL : -HUGE_VAL;
  }

  [[noreturn]] static void refuse(const char* key, const char* wanted) {
    throw std::runtime_error(fmt::format("\"{}\" must be {}", key, wanted));
  }
};

template <std::size_t... Index>
std::optional<Event> blank_event(std::string_view type, std::index_sequence<Index...> /*indices*/) {
  std::optional<Event> event;
  ((type == kEventTypes[Index] ? void(event.emplace(std::in_place_index<Index>)) : void()), ...);
  return event;
}

}  // namespace

Header decode_header(std::string_view line) {
  const Json json = line.starts_with('{') && line.size() > 2 ? parse(line) : Json::object();
  if (json.value("type", Json()) != "history") {
    throw std::runtime_error("this is not a history: its first line lacks \"type\": \"history\"");
  }
  const Decoder decoder{json};
  std::int64_t format = 0;
  decoder("format", format);
  if (format < 1 || format > kFormat) {
    throw std::runtime_error(
        fmt::format("this history has format {}, and this release reads formats up to {}", format, kFormat));
  }
  std::optional<std::string> torch;
  decoder("torch", torch);
  Header header{torch.value_or("unknown"), decoder.at("scenario", &Json::is_object, "an object").dump()};
  decoder("standard_case", header.standard_case);
  decoder("gave_up", header.gave_up);
  decoder("framework", header.framework);
  decoder("uncompiled", header.uncompiled);
  header.format = format;
  if (!json.contains("ignores")) return header;
  for (const Json& ignore : decoder.at("ignores", &Json::is_array, "a list")) {
    const Decoder inner{ignore};
    fields(inner, header.ignores.emplace_back());
  }
  return header;
}

std::optional<RunHeader> decode_run_header(std::string_view line) {
  if (!may_be(line, "run")) return std::nullopt;
  const Json json = parse(line);
  if (json.value("type", Json()) != "run") return std::nullopt;
  const Decoder decoder{json};
  RunHeader header{.scenario = decoder.at("scenario", &Json::is_object, "an object").dump()};
  decoder("role", header.role);
  return header;
}

int decode_rank(std::string_view line) {
  constexpr std::string_view kUsualStart = "{\"rank\":";
  std::int64_t rank = -1;
  if (line.starts_with(kUsualStart)) std::from_chars(line.data() + kUsualStart.size(), line.data() + line.size(), rank);
  if (rank < 0) Decoder{parse(line)}("rank", rank);
  return static_cast<int>(std::min<std::int64_t>(rank, std::numeric_limits<int>::max()));
}

std::optional<Event> decode(std::string_view line) {
  const Json json = parse(line);
  Decoder decoder{json};
  std::string type;
  decoder("type", type);
  std::optional<Event> event = blank_event(type, std::make_index_sequence<std::variant_size_v<Event>>());
  if (event) std::visit([&](auto& body) { fields(decoder, body); }, *event);
  return event;
}

bool may_be(std::string_view line, std::string_view type) {
  return line.find(fmt::format("\"{}\"", type)) != std::string_view::npos;
}

}  // namespace misstep::history

#include <fmt/format.h>

#include <charconv>
#include <cmath>
#include <map>
#include <type_traits>
#include <utility>

#include "harness/scenario/program.h"
#include "harness/scenario/scenario_json.h"
#include "harness/scenario/schema.h"
#include "harness/support/text.h"
#include "trainer/presets.h"

namespace misstep {
namespace {

using schema::Range;

/// A value, and its dotted path for messages.
struct Input {
  const Node& node;
  std::string path;

  [[nodiscard]] Input child(const Node& member, std::string_view step) const {
    return {member, path.empty() ? std::string(step) : fmt::format("{}.{}", path, step)};
  }
  [[noreturn]] void must_be(std::string_view wanted, const std::string& hint = "") const {
    throw InputError(node.place,
                     fmt::format("{} must be {}, not {}", path.empty() ? "a scenario" : path, wanted, node.describe()),
                     hint);
  }
};

std::string describe(const Range& range) {
  if (range.low == -DBL_MAX) return "";
  const std::string low = fmt::format(" {} {:g}", range.open_low ? "above" : "of at least", range.low);
  return range.high == DBL_MAX ? low
                               : fmt::format("{} and {} {:g}", low, range.open_high ? "below" : "at most", range.high);
}

/// A string as a name is compared. Empty for any other value.
std::string word_in(const Node& node) {
  return node.is<std::string>() ? folded(std::get<std::string>(node.value)) : "";
}

void read(const Input& input, bool& value, const Range& /*range*/) {
  const std::string word = word_in(input.node);
  if (!input.node.is<bool>() && word != "true" && word != "false") input.must_be("true or false");
  value = input.node.is<bool>() ? std::get<bool>(input.node.value) : word == "true";
}

void read(const Input& input, std::string& value, const Range& /*range*/) {
  // A column may be given by its number.
  if (const auto* number = std::get_if<std::uint64_t>(&input.node.value);
      number != nullptr && input.path == "workload.label") {
    value = std::to_string(*number);
    return;
  }
  const bool is_number = input.node.is<std::uint64_t>() || input.node.is<double>();
  if (!input.node.is<std::string>()) input.must_be("a string", is_number ? "put it in double quotes" : "");
  value = std::get<std::string>(input.node.value);
}

/// A number, in quotes or not.
struct Numeral {
  double number = std::nan("");
  std::optional<std::uint64_t> exact;  ///< A seed may have more digits than a double keeps.
};

Numeral numeral_in(const Node& node) {
  if (const auto* exact = std::get_if<std::uint64_t>(&node.value)) return {static_cast<double>(*exact), *exact};
  if (const auto* real = std::get_if<double>(&node.value)) return {*real};
  const std::string word = word_in(node);
  std::uint64_t exact = 0;
  const auto [end, error] = std::from_chars(word.data(), word.data() + word.size(), exact);
  if (error == std::errc() && end == word.data() + word.size()) return {static_cast<double>(exact), exact};
  return {parse_number(word).value_or(std::nan(""))};
}

template <typename Number>
  requires std::is_arithmetic_v<Number>
void read(const Input& input, Number& value, const Range& range) {
  constexpr bool kWhole = std::is_integral_v<Number>;
  const auto [number, exact] = numeral_in(input.node);
  const bool fits = (range.open_low ? number > range.low : number >= range.low) &&
                    (range.open_high ? number < range.high : number <= range.high) &&
                    (!kWhole || exact || (number == std::floor(number) && number < 0x1p64));
  if (!fits) {
    const bool has_comma = word_in(input.node).find(',') != std::string::npos;
    input.must_be((kWhole ? "a whole number" : "a number") + describe(range),
                  has_comma ? "a comma may mark decimals or thousands: write a number like 1024 or 0.5" : "");
  }
  value = exact ? static_cast<Number>(*exact) : static_cast<Number>(number);
}

std::size_t read_choice(const Input& input, std::string_view what, const std::vector<std::string>& names) {
  if (!input.node.is<std::string>()) input.must_be("a string", suggest("", names));
  const auto& name = std::get<std::string>(input.node.value);
  const auto found = std::ranges::find(names, folded(name));
  if (found != names.end()) return found - names.begin();
  throw InputError(input.node.place, fmt::format("unknown {} {}", what, in_quotes(name)), suggest(name, names));
}

template <NamedEnum Enum>
void read(const Input& input, Enum& value, const Range& /*range*/) {
  const std::string what = std::is_same_v<Enum, FaultKind> ? "fault kind" : input.path;
  value = static_cast<Enum>(read_choice(input, what, strings_of(kNames<Enum>)));
}

void read(const Input& input, ByteCount& value, const Range& /*range*/) {
  if (!input.node.is<std::string>()) return read(input, value.count, Range{1, 1e15});
  static const std::map<std::string_view, double> kUnits{
      {"", 1},      {"b", 1},        {"kb", 1e3},     {"mb", 1e6},     {"gb", 1e9},
      {"tb", 1e12}, {"kib", 0x1p10}, {"mib", 0x1p20}, {"gib", 0x1p30}, {"tib", 0x1p40}};
  const std::string_view text = trim(std::get<std::string>(input.node.value));
  double number = 0;
  const char* end = std::from_chars(text.data(), text.data() + text.size(), number).ptr;
  const auto unit = kUnits.find(folded(text.substr(end - text.data())));
  const double bytes = unit != kUnits.end() ? number * unit->second : 0;
  if (!(bytes >= 1 && bytes <= 1e15)) input.must_be("a size such as 1048576, \"512MiB\" or \"2GB\"");
  value.count = static_cast<std::int64_t>(bytes);
}

void read(const Input& input, Selection& value, const Range& range);
template <typename Struct>
  requires std::is_class_v<Struct>
void read(const Input& input, Struct& value, const Range& range);

template <typename Item>
void read(const Input& input, std::vector<Item>& items, const Range& range) {
  if (!input.node.is<Node::List>()) input.must_be("a list");
  items.assign(input.node.children.size(), Item{});
  for (std::size_t i = 0; i < items.size(); ++i) {
    read(input.child(input.node.children[i], std::to_string(i)), items[i], range);
  }
}

void read(const Input& input, std::array<double, 2>& pair, const Range& range) {
  if (input.node.children.size() != 2) input.must_be("a list of two numbers");
  std::vector<double> items;
  read(input, items, range);
  pair = {items[0], items[1]};
}

template <typename Value>
void read(const Input& input, std::optional<Value>& value, const Range& range) {
  const std::string word = std::is_same_v<Value, std::string> ? "" : word_in(input.node);
  if (input.node.is<std::nullptr_t>() || word == "null" || word == "none") return value.reset();
  if (!value) value.emplace();
  read(input, *value, range);
}

/// Reads the keys that it is asked for over their present values, and knows afterwards which were not asked for.
class ObjectReader {
 public:
  explicit ObjectReader(Input input) : input_(std::move(input)) {
    if (!input_.node.is<Node::Object>()) input_.must_be("an object");
  }

  std::optional<Input> member(std::string_view key) {
    known_.emplace_back(key);
    const Node* node = input_.node.find(key);
    return node != nullptr ? std::optional(input_.child(*node, key)) : std::nullopt;
  }

  template <typename Value>
  void operator()(std::string_view key, Value& value, const Range& range = {}) {
    if (const auto found = member(key)) read(*found, value, range);
  }

  void refuse_other_keys() const {
    for (const Node& child : input_.node.children) {
      if (std::ranges::find(known_, child.key) != known_.end()) continue;
      throw InputError(
          child.key_place,
          fmt::format("unknown key {}{}", in_quotes(child.key), input_.path.empty() ? "" : " in " + input_.path),
          suggest(child.key, known_));
    }
  }

 private:
  Input input_;
  std::vector<std::string> known_;
};

void read(const Input& input, Selection& value, const Range& range) {
  const Node& node = input.node;
  if (node.is<Node::Object>()) {
    ObjectReader object(input);
    object("from", value.from);
    object("to", value.to);
    object.refuse_other_keys();
    if (value.to.value_or(value.from) < value.from) {
      throw InputError(node.place,
                       fmt::format("{} ends at {}, before it starts at {}", input.path, *value.to, value.from));
    }
  } else if (!node.children.empty()) {
    read(input, value.listed, range);
  } else if (!std::isnan(numeral_in(node).number)) {
    read(input, value.listed.emplace_back(), range);
  } else if (word_in(node) != "all") {
    input.must_be(R"(a number, a list of numbers, {"from": 5, "to": 9} or "all")");
  }
}

/// A preset fills every key before the keys beside it are read.
void apply_preset(const Input& input, ObjectReader& object, Policy& policy) {
  ObjectReader inputs(input);
  schema::preset_inputs(inputs, policy);
  const auto name = object.member("preset");
  const std::size_t index = name ? read_choice(*name, "preset", names_in(presets())) : 0;
  policy = preset(presets()[index].name, policy.precision, policy.accumulation, policy.ranks);
}

template <typename Struct>
  requires std::is_class_v<Struct>
void read(const Input& input, Struct& value, const Range& /*range*/) {
  ObjectReader object(input);
  if constexpr (std::is_same_v<Struct, Policy>) apply_preset(input, object, value);
  if constexpr (std::is_same_v<Struct, Scenario>) {
    // The loader has resolved these. They are named here so that a near miss is recognised.
    object.member("extends");
    object.member("matrix");
  }
  schema::fields(object, value);
  object.refuse_other_keys();
  if (std::is_same_v<Struct, Fault> && input.node.find("kind") == nullptr) {
    throw InputError(input.node.place, input.path + " has no \"kind\"", "`misstep list faults` shows them all");
  }
}

/// The names that `check_scenario` looks up. A script's modules keep their case, which Python minds.
void fold_names(Scenario& scenario) {
  const auto fold = [](std::optional<std::string>& name) {
    if (name) name = folded(*name);
  };
  Expectation& expect = scenario.expect;
  fold(scenario.defect);
  std::ranges::transform(expect.violated, expect.violated.begin(), folded);
  if (expect.warned) std::ranges::transform(*expect.warned, expect.warned->begin(), folded);
  if (scenario.program) return;
  for (Fault& fault : scenario.faults) fold(fault.module);
  if (expect.first_nonfinite) fold(expect.first_nonfinite->module);
}

}  // namespace

Scenario read_scenario(const Node& document) {
  Scenario scenario;
  // A later format's keys would otherwise be reported as mistakes.
  ObjectReader({document, ""})("format", scenario.format, schema::kCount);
  if (scenario.format != kScenarioFormat) {
    throw InputError(document.place_of("format"), fmt::format("format {} needs a later misstep", scenario.format),
                     fmt::format("this one reads format {}", kScenarioFormat));
  }
  read(Input{document, ""}, scenario, {});
  fold_names(scenario);
  resolve_program(scenario, document);
  return scenario;
}

}  // namespace misstep

#include "harness/explore/scenario_text.h"

#include <algorithm>
#include <utility>

#include "harness/scenario/schema.h"
#include "harness/support/overloaded.h"

namespace misstep::explore {
namespace {

/// A fault's keys in the schema's order, each with its value as JSON.
class FaultKeys {
 public:
  explicit FaultKeys(Fault fault) { schema::fields(*this, fault); }

  template <typename Value>
  void operator()(std::string_view key, const Value& value, const schema::Range& /*range*/ = {}) {
    values.emplace_back(key, written(value));
  }

  std::vector<std::pair<std::string_view, std::string>> values;

 private:
  static std::string written(const auto& value) { return json_of(value); }
  static std::string written(const std::optional<ByteCount>& bytes) { return bytes ? json_of(bytes->count) : "null"; }
  static std::string written(const Selection& selection) {
    if (selection.listed.size() == 1) return json_of(selection.listed[0]);
    if (!selection.listed.empty()) return json_of(selection.listed);
    return R"({"from":)" + json_of(selection.from) + (selection.to ? R"(,"to":)" + json_of(selection.to) : "") + "}";
  }
};

void write_node(JsonWriter& json, const Node& node) {
  const auto write_members = [&] {
    for (const Node& member : node.children) write_node(json.key(member.key), member);
  };
  std::visit(
      Overloaded{[&](std::nullptr_t) { json.value(std::nullopt); }, [&](Node::Object) { json.object(write_members); },
                 [&](Node::List) { json.array(node.children, [&](const Node& item) { write_node(json, item); }); },
                 [&](const auto& scalar) { json.value(scalar); }},
      node.value);
}

}  // namespace

std::string json_of(const std::vector<Fault>& faults) {
  JsonWriter json;
  json.array(faults, [&](const Fault& fault) {
    const FaultKeys defaults({.kind = fault.kind});
    json.object([&] {
      for (const auto& value : FaultKeys(fault).values) {
        if (value.first == "kind" || std::ranges::count(defaults.values, value) == 0)
          json.key(value.first).raw(value.second);
      }
    });
  });
  return json.take();
}

std::string text_of(Node document) {
  std::ranges::stable_partition(document.children, [](const Node& member) { return member.key == "about"; });
  JsonWriter json(/*indented_depth=*/1);
  write_node(json, document);
  return json.take() + '\n';
}

}  // namespace misstep::explore

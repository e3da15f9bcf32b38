#include "harness/history/codec.h"
#include "harness/history/fields.h"
#include "harness/support/json_writer.h"

namespace misstep::history {
namespace {

struct Encoder {
  JsonWriter& json;

  /// Nine digits are more than a sketch of fp32 values is accurate to.
  void operator()(std::string_view key, const Sketch& sketch) {
    if (sketch != Sketch{}) json.key(key).array(sketch, [&](double slot) { json.rounded(slot, 9); });
  }

  template <typename Value>
  void operator()(std::string_view key, const std::optional<Value>& value) {
    if (value) (*this)(key, *value);
  }

  template <typename Value>
  void operator()(std::string_view key, const Value& value) {
    if constexpr (requires { json.value(value); }) {
      json.field(key, value);
    } else {
      json.key(key).object([&] { fields(*this, value); });
    }
  }
};

}  // namespace

std::string encode(const Header& header) {
  JsonWriter json;
  json.object([&] {
    json.field("format", header.format);
    json.field("type", "history");
    json.field("torch", header.torch);
    Encoder{json}("standard_case", header.standard_case);
    Encoder encoder{json};
    encoder("gave_up", header.gave_up);
    encoder("framework", header.framework);
    encoder("uncompiled", header.uncompiled);
    if (!header.ignores.empty())
      json.key("ignores").array(header.ignores,
                                [&](const Ignore& ignore) { json.object([&] { fields(encoder, ignore); }); });
    json.key("scenario").raw(header.scenario);
  });
  return json.take() + '\n';
}

std::string encode(const RunHeader& header) {
  JsonWriter json;
  json.object([&] {
    // A reader of format 1 expects a rank on every line but the first.
    json.field("rank", 0);
    json.field("type", "run");
    json.field("role", header.role);
    json.key("scenario").raw(header.scenario);
  });
  return json.take() + '\n';
}

std::string encode(int rank, const Event& event) {
  JsonWriter json;
  Encoder encoder{json};
  json.object([&] {
    json.field("rank", rank);
    json.field("type", kEventTypes[event.index()]);
    std::visit([&](const auto& body) { fields(encoder, body); }, event);
  });
  return json.take() + '\n';
}

}  // namespace misstep::history

#include "harness/scenario/scenario_json.h"
#include "harness/scenario/schema.h"
#include "harness/support/json_writer.h"

namespace misstep {
namespace {

class Writer {
 public:
  explicit Writer(int indented_depth) : json_(indented_depth) {}

  template <typename Value>
  void operator()(std::string_view key, Value& value, const schema::Range& /*range*/ = {}) {
    json_.key(key);
    write(value);
  }

  template <typename Value>
  std::string document(Value& value) {
    write(value);
    return json_.take();
  }

 private:
  void write(ByteCount& bytes) { json_.value(bytes.count); }

  void write(Selection& selection) {
    if (!selection.listed.empty()) return json_.value(selection.listed);
    json_.object([&] {
      json_.field("from", selection.from);
      if (selection.to) json_.field("to", selection.to);
    });
  }

  void write(std::vector<Fault>& faults) {
    json_.array(faults, [&](Fault fault) { write(fault); });
  }

  template <typename Value>
  void write(std::optional<Value>& value) {
    value ? write(*value) : json_.value(std::nullopt);
  }

  template <typename Value>
  void write(Value& value) {
    if constexpr (requires { json_.value(value); }) {
      json_.value(value);
    } else {
      json_.object([&] { schema::fields(*this, value); });
    }
  }

  JsonWriter json_;
};

}  // namespace

std::string to_json(Scenario scenario) { return Writer(0).document(scenario); }

std::string to_json(Policy policy) { return Writer(1).document(policy); }

}  // namespace misstep

#include <utility>

#include "harness/scenario/program.h"
#include "harness/scenario/scenario_json.h"
#include "harness/scenario/schema.h"
#include "harness/support/json_writer.h"

namespace misstep {
namespace {

class Writer {
 public:
  explicit Writer(int indented_depth, Program program = {}) : json_(indented_depth), program_(std::move(program)) {}

  template <typename Value>
  void operator()(std::string_view key, Value& value, const schema::Range& /*range*/ = {}) {
    const std::string parent = std::exchange(path_, path_ + (path_.empty() ? "" : ".") + std::string(key));
    if (belongs()) {
      json_.key(key);
      write(value);
    }
    path_ = parent;
  }

  template <typename Value>
  std::string document(Value& value) {
    write(value);
    return json_.take();
  }

 private:
  /// A program has no workload, and of its policy only what was declared must be read back as declared.
  [[nodiscard]] bool belongs() const {
    if (!program_) return std::ranges::count(kProgramKeys, path_) == 0;
    if (path_.starts_with("trainer.patience.")) return true;
    return path_.starts_with("trainer.") ? program_.declares(path_.substr(path_.find('.') + 1)) : path_ != "workload";
  }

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
  Program program_;
  std::string path_;
};

}  // namespace

std::string to_json(Scenario scenario) { return Writer(0, scenario.program).document(scenario); }

std::string to_json(Policy policy) { return Writer(1).document(policy); }

}  // namespace misstep

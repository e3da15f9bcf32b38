#include "harness/scenario/program.h"

#include <fmt/format.h>

#include <array>

#include "harness/scenario/inheritance.h"
#include "harness/support/secrets.h"
#include "harness/support/text.h"

namespace misstep {
namespace {

/// What a preset says of a loop's behaviour. Its precision, accumulation and optimizer are the user's own choice.
constexpr std::array kKeysOfPreset{"normalise", "tail",    "bad_loss",         "bad_grads",
                                   "patience",  "on_skip", "on_skip.schedule", "on_skip.buffers"};

void note_declared(const Node& object, const std::string& prefix, std::vector<std::string>& keys) {
  for (const Node& member : object.children) {
    keys.push_back(prefix + member.key);
    if (member.is<Node::Object>()) note_declared(member, prefix + member.key + ".", keys);
  }
}

/// From outside, a skip shows only at the step, and an epoch not at all.
void check_protection(const Policy& policy, const Node& document) {
  if (!policy.patience) return;
  if (policy.patience->counts != PatiencePolicy::Counts::window)
    throw InputError(document.place_of("trainer.patience.counts"), R"(`protect` can count only by "window")");
  if (policy.patience->reset == PatiencePolicy::Reset::epoch)
    throw InputError(document.place_of("trainer.patience.reset"), "`protect` sees no epochs",
                     R"(use "clean" or "never")");
}

}  // namespace

void resolve_program(Scenario& scenario, const Node& document) {
  Program& program = scenario.program;
  if (!program) return;
  program.command = hide_secrets(std::move(program.command));
  program.resume = hide_secrets(std::move(program.resume));
  if (const Node* trainer = document.find("trainer")) note_declared(*trainer, "", program.declared);
  if (program.declares("preset"))
    program.declared.insert(program.declared.end(), kKeysOfPreset.begin(), kKeysOfPreset.end());
  program.hides_gpu = document.find("device") != nullptr && scenario.device == DeviceKind::cpu;
  program.has_timeout = document.find("timeout") != nullptr;
  const bool named = !program.directory.empty();
  const auto path = beside(document.place_of(named ? "directory" : "command"), named ? program.directory : ".");
  program.directory = std::filesystem::absolute(path).lexically_normal().string();
}

void check_program(const Scenario& scenario, const Node& document) {
  const auto refuse = [&](const std::string& path, const std::string& cause, const std::string& hint = "") {
    throw InputError(document.place_of(path), cause, hint);
  };
  const Program& program = scenario.program;
  const char* example = R"(for example: "command": ["python", "train.py"])";
  if (!program) {
    if (document.find("command") != nullptr) refuse("command", "the command is empty", example);
    for (const char* key : kProgramKeys) {
      if (document.find(key) != nullptr) refuse(key, fmt::format("\"{}\" needs a \"command\"", key), example);
    }
    return;
  }
  if (document.find("workload") != nullptr) refuse("workload", R"(a scenario has either a "workload" or a "command")");
  if (scenario.defect) refuse("defect", "a defect can only be planted in the built-in loop");
  if (program.protect) check_protection(scenario.trainer, document);
  if (program.declares("ranks") && program.against_ranks == scenario.trainer.ranks)
    refuse("against_ranks", "the run has so many ranks itself", "name another number, such as 1");
  if (const auto& loss = program.loss) {
    const std::size_t colon = loss->find_last_not_of("0123456789");
    if (colon == std::string::npos || colon == 0 || colon + 1 == loss->size() || (*loss)[colon] != ':')
      refuse("loss", "expected FILE:LINE, and not " + in_quotes(*loss), "for example: train.py:41");
  }
  for (std::size_t i = 0; i < scenario.faults.size(); ++i) {
    const Fault& fault = scenario.faults[i];
    const std::string path = fmt::format("faults.{}", i);
    if (program.declares("ranks") && fault.rank.highest() >= scenario.trainer.ranks)
      refuse(path + ".rank",
             fmt::format("rank {} is past the last rank, {}", fault.rank.highest(), scenario.trainer.ranks - 1));
    if (fault.kind == FaultKind::memory_limit && fault.bytes.has_value() == fault.of_peak.has_value())
      refuse(path, R"(a memory_limit needs either "bytes" or "of_peak")");
  }
}

}  // namespace misstep

#include "trainer/diagnose/replay.h"

#include <cstdlib>
#include <iostream>
#include <nlohmann/json.hpp>
#include <sstream>
#include <stdexcept>

#include "trainer/diagnose/capsule.h"
#include "trainer/diagnose/watch.h"
#include "trainer/storage/atomic_file.h"
#include "trainer/storage/json_numbers.h"

namespace misstep {
namespace {

/// The exit codes of `misstep replay`.
constexpr int kExitReproduced = 1;
constexpr int kExitBadCapsule = 2;
constexpr int kExitNotReproduced = 3;

void load_model(const std::filesystem::path& path, const Capsule& capsule, const Model& model) {
  NamedTensors live;
  for (const Parameter& parameter : model.parameters) live[parameter.name] = parameter.tensor.variable_data();
  for (const Buffer& buffer : model.buffers) live[buffer.name] = buffer.tensor.variable_data();
  if (const auto misfit = find_misfit(capsule.model, live)) {
    throw std::runtime_error(path.string() + ": cannot be replayed on this model: " + *misfit);
  }
  for (const auto& [name, tensor] : live) tensor.copy_(capsule.model.at(name));
}

Replay replay_rank(const std::filesystem::path& path, const Capsule& capsule, const Model& model, bool trap) {
  load_model(path, capsule, model);
  for (RecordedPass pass : capsule.passes) {
    // Where a loss was bad, an earlier batch's routine overflow is not what the capsule is about.
    if (capsule.bad_loss) pass.gradient.reset();
    if (auto diagnosis = diagnose(model, capsule.precision, pass, capsule.scale)) {
      if (trap) find_culprit(model, capsule.precision, pass, {.break_at = diagnosis->culprit.ordinal});
      return {capsule.rank, pass.batch, std::move(diagnosis)};
    }
  }
  return {capsule.rank, capsule.batch};
}

std::string listed(const auto& numbers) {
  std::string text;
  for (const auto number : numbers) text += (text.empty() ? "" : ", ") + std::to_string(number);
  return text;
}

nlohmann::json answer_of(const Replay& replay) {
  nlohmann::json answer{{"reproduced", replay.diagnosis.has_value()}, {"rank", replay.rank}, {"batch", replay.batch}};
  if (!replay.ranks_missing.empty()) answer["ranks_missing"] = replay.ranks_missing;
  if (!replay.diagnosis) return answer;
  const Culprit& culprit = replay.diagnosis->culprit;
  answer["phase"] = culprit.backward ? "backward" : "forward";
  if (!culprit.op.empty()) answer["op"] = culprit.op;
  if (!culprit.module.empty()) answer["module"] = culprit.module;
  if (!culprit.fed_by.empty()) answer["fed_by"] = culprit.fed_by;
  answer["inherited"] = culprit.inherited;
  answer["inputs"] = nlohmann::json::array();
  for (const ValueRange& input : culprit.inputs) {
    answer["inputs"].push_back({{"dtype", input.dtype},
                                {"shape", input.shape},
                                {"min", number_as<nlohmann::json>(input.min)},
                                {"max", number_as<nlohmann::json>(input.max)},
                                {"nan", input.nan},
                                {"inf", input.inf}});
  }
  answer["samples"] = replay.diagnosis->samples;
  answer["survives"] = {{"fp32", replay.diagnosis->survives_fp32}, {"bf16", replay.diagnosis->survives_bf16}};
  return answer;
}

}  // namespace

Replay replay_capsule(const std::filesystem::path& path, const Model& model, bool trap) {
  const Capsule capsule = read_capsule(path);
  Replay own = replay_rank(path, capsule, model, trap);
  for (int rank = 0; rank < capsule.ranks && !own.diagnosis && !capsule.bad_loss; ++rank) {
    if (rank == capsule.rank) continue;
    const std::filesystem::path beside = capsule_of_rank(path, rank);
    if (!std::filesystem::exists(beside)) {
      own.ranks_missing.push_back(rank);
    } else if (Replay other = replay_rank(beside, read_capsule(beside), model, trap); other.diagnosis) {
      return other;
    }
  }
  return own;
}

std::string to_text(const Replay& replay) {
  std::ostringstream text;
  if (!replay.diagnosis) {
    text << "The non-finite value did not come back.\n";
    if (!replay.ranks_missing.empty())
      text << "  No capsule was found for rank " << listed(replay.ranks_missing) << ".\n";
    return text.str();
  }
  const Diagnosis& diagnosis = *replay.diagnosis;
  const Culprit& culprit = diagnosis.culprit;
  text << "rank " << replay.rank << ", batch " << replay.batch << ": "
       << (culprit.op.empty() ? "something outside ATen" : culprit.op) << (culprit.inherited ? " read" : " made")
       << " a non-finite value in the " << (culprit.backward ? "backward" : "forward") << " pass\n";
  if (!culprit.module.empty()) text << "  module:   " << culprit.module << '\n';
  if (!culprit.fed_by.empty()) text << "  fed by:   " << culprit.fed_by << '\n';
  for (const ValueRange& input : culprit.inputs) {
    text << "  input:    " << input.dtype << " [" << listed(input.shape) << "]";
    if (std::isfinite(input.min)) text << ", from " << input.min << " to " << input.max;
    if (input.nan > 0) text << ", " << input.nan << " NaN";
    if (input.inf > 0) text << ", " << input.inf << " infinite";
    text << '\n';
  }
  text << "  samples:  " << (diagnosis.samples.empty() ? "no single one" : listed(diagnosis.samples)) << '\n'
       << "  fp32:     " << (diagnosis.survives_fp32 ? "survives" : "fails") << '\n'
       << "  bf16:     " << (diagnosis.survives_bf16 ? "survives" : "fails") << '\n';
  return text.str();
}

void replay_if_asked(const Model& model) {
  const auto variable = [](const char* name) { return std::string(std::getenv(name) ? std::getenv(name) : ""); };
  if (variable("MISSTEP_REPLAY").empty()) return;
  nlohmann::json answer;
  int exit_code = kExitBadCapsule;
  try {
    const Replay replay = replay_capsule(variable("MISSTEP_REPLAY"), model, variable("MISSTEP_REPLAY_BREAK") == "1");
    std::cout << to_text(replay);
    answer = answer_of(replay);
    exit_code = replay.diagnosis ? kExitReproduced : kExitNotReproduced;
  } catch (const std::exception& error) {
    const std::string text = error.what();
    const std::string cause = text.substr(0, text.find('\n'));
    std::cerr << "error: " << cause << '\n';
    answer = {{"reproduced", false}, {"error", cause}};
  }
  if (const std::string path = variable("MISSTEP_REPLAY_RESULT"); !path.empty()) {
    AtomicFile file(path);
    file.write(answer.dump(-1, ' ', false, nlohmann::json::error_handler_t::replace));
    file.commit();
  }
  // Were it to return, the program would go on to evaluate or save the capsule's weights as if it had trained them.
  std::exit(exit_code);
}

}  // namespace misstep

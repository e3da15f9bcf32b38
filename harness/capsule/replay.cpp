#include "harness/capsule/replay.h"

#include <fmt/format.h>

#include <cstdlib>
#include <deque>
#include <fstream>

#include "harness/capsule/launch.h"
#include "harness/engine/subjects/program/caches.h"
#include "harness/engine/subjects/program/environment.h"
#include "harness/support/secrets.h"
#include "harness/support/text.h"

namespace misstep::capsule {
namespace {

/// Enough for the end of a traceback, and little enough for a screen.
constexpr std::size_t kLinesShown = 12;
constexpr std::size_t kLineBytes = 300;
/// Far more than any diagnosis. A larger file is something else, and is not read into memory.
constexpr std::uintmax_t kMaxAnswerBytes = 64 << 20;

std::string last_lines(const std::filesystem::path& log) {
  std::deque<std::string> lines;
  std::ifstream file(log);
  for (std::string line; std::getline(file, line);) {
    // A progress bar draws itself again after each carriage return.
    lines.push_back(hide_secrets(line.substr(line.rfind('\r') + 1)).substr(0, kLineBytes) + '\n');
    if (lines.size() > kLinesShown) lines.pop_front();
  }
  std::string text;
  for (const std::string& line : lines) text += line;
  return text;
}

}  // namespace

std::vector<std::string> under_gdb(const std::vector<std::string>& words) {
  std::vector<std::string> command{"gdb", "-quiet", "-ex", "run", "--args"};
  command.insert(command.end(), words.begin(), words.end());
  return command;
}

Replay::Replay(const std::filesystem::path& path, Capsule capsule, std::vector<std::string> command)
    : path_(std::filesystem::absolute(path)), capsule_(std::move(capsule)), command_{.words = std::move(command)} {
  std::filesystem::create_directory(answer().parent_path());
}

std::optional<std::string> Replay::find_command() {
  if (!command_.words.empty()) {
    require_program(command_);
    return std::nullopt;
  }
  if (capsule_.producer == Producer::libtorch) {
    return "a C++ program saved it, and only that program has the model. Name it: misstep replay CAPSULE -- PROGRAM";
  }
  const std::string script = capsule_.script.empty() ? "" : " It was saved by " + in_quotes(capsule_.script) + ".";
  const std::string advice = script + " Name your own copy: misstep replay CAPSULE -- python SCRIPT ARGUMENTS";
  auto recorded = recorded_launch(capsule_.launch);
  if (!recorded) return "you did not start this run on this machine, and no command is taken from a capsule." + advice;
  std::error_code ignored;
  for (const std::filesystem::path& path : {recorded->folder, std::filesystem::path(recorded->words[0])}) {
    if (!std::filesystem::exists(path, ignored)) return in_quotes(path.string()) + " is gone." + advice;
  }
  command_ = *std::move(recorded);
  return std::nullopt;
}

Invocation Replay::shadowed(const std::string& shadow) const {
  Invocation command = command_;
  Variables& variables = command.variables;
  const auto recorded_path = variables.extract("PYTHONPATH");
  // What the user sets now comes before what the script read then.
  std::erase_if(variables, [](const auto& variable) { return std::getenv(variable.first.c_str()) != nullptr; });
  std::filesystem::create_directory(scratch_.path() / shadow);
  const bool is_python = capsule_.producer == Producer::python;
  for (const auto& [name, value] : engine::program::guarded_entry(is_python ? "misstep.replay" : "",
                                                                  scratch_.path() / shadow, answer().parent_path()))
    variables[name] = value;
  if (is_python && recorded_path) *variables["PYTHONPATH"] += ":" + recorded_path.mapped().value_or("");
  for (const char* name : {"MISSTEP_WATCH", "MISSTEP_REPLAY_BREAK", "RANK", "LOCAL_RANK", "WORLD_SIZE"}) {
    variables[name] = std::nullopt;
  }
  variables["MISSTEP_REPLAY"] = path_.string();
  variables["MISSTEP_REPLAY_RESULT"] = answer().string();
  return command;
}

Diagnosis Replay::run(double timeout_seconds) {
  if (auto lack = find_command()) return {.error = std::move(lack)};
  const std::filesystem::path log = scratch_.path() / "output";
  // So that they are known if the program prints them.
  hide_secrets(command_.words);
  Ending ending;
  try {
    ending = run_quietly(shadowed("shadow"), log, answer(), timeout_seconds, engine::program::require_room);
  } catch (const std::runtime_error& error) {
    return {.error = error.what()};
  }
  engine::program::publish_downloads(scratch_.path() / "shadow");
  if (std::filesystem::exists(answer())) {
    return parse_diagnosis(read_text_file(answer(), {answer().string()}, kMaxAnswerBytes), capsule_);
  }
  return {
      .error = ending.timed_out
                   ? fmt::format("the program gave no answer in {:g} s; --timeout allows it longer", timeout_seconds)
                   : fmt::format("the program {} before it called the model as it did in that batch", ending.text),
      .program_output = last_lines(log)};
}

void Replay::debug() {
  std::filesystem::remove(answer());
  Invocation command = shadowed("debug-shadow");
  command.variables["MISSTEP_REPLAY_BREAK"] = "1";
  if (capsule_.producer == Producer::libtorch) {
    // The file shadow is for the program, and not for gdb.
    const std::string preload = "set environment LD_PRELOAD " + *command.variables.extract("LD_PRELOAD").mapped();
    command.words = under_gdb(command.words);
    command.words.insert(command.words.begin() + 1, {"-ex", preload, "-ex", "handle SIGSYS nostop noprint pass"});
  }
  require_program(command);
  run_interactively(command);
}

}  // namespace misstep::capsule

#include "harness/capsule/launch.h"

#include <fmt/chrono.h>
#include <fmt/format.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cstdlib>
#include <ctime>

#include "harness/capsule/json_input.h"
#include "harness/engine/subjects/program/environment.h"
#include "harness/support/text.h"

namespace misstep::capsule {
namespace {

/// More than the arguments and environment that Linux lets a process start with.
constexpr std::uintmax_t kMaxRecordBytes = 16 << 20;

std::string inherited(const char* name) {
  const char* value = std::getenv(name);
  return value != nullptr ? value : "";
}

/// As in misstep/watch/launch.py, which writes there.
std::vector<std::filesystem::path> record_folders() {
  return {state_folder() / "launches", fmt::format("/tmp/misstep-launches-{}", getuid())};
}

/// Records hold the bytes of paths and arguments as Latin-1, since they need not be UTF-8.
std::string bytes_from_latin1(const std::string& text) {
  std::string bytes;
  for (std::size_t at = 0; at < text.size(); ++at) {
    const bool is_pair = (text[at] & 0x80) != 0 && at + 1 < text.size();
    const char lead = text[at];
    bytes += is_pair ? static_cast<char>((lead << 6) | (text[++at] & 0x3f)) : lead;
  }
  return bytes;
}

}  // namespace

std::filesystem::path state_folder() {
  const std::string chosen = inherited("XDG_STATE_HOME");
  return std::filesystem::path(chosen.empty() ? inherited("HOME") + "/.local/state" : chosen) / "misstep";
}

bool only_ours(const std::filesystem::path& path) {
  struct stat status{};
  return lstat(path.c_str(), &status) == 0 && status.st_uid == getuid() && (status.st_mode & (S_IWGRP | S_IWOTH)) == 0;
}

Variables watch_variables(const std::filesystem::path& folder) {
  Variables variables = engine::program::python_entry("misstep.watch");
  variables["MISSTEP_WATCH"] = std::filesystem::absolute(folder).lexically_normal().string();
  const std::time_t now = std::time(nullptr);
  std::tm local{};
  variables["MISSTEP_WATCH_RUN"] = fmt::format("{:%Y%m%d-%H%M%S}-{}", *localtime_r(&now, &local), getpid());
  return variables;
}

std::optional<Invocation> recorded_launch(const std::string& name) {
  if (name.empty() || name.find_first_not_of("0123456789abcdef") != std::string::npos) return std::nullopt;
  for (const std::filesystem::path& folder : record_folders()) {
    const std::filesystem::path path = folder / (name + ".json");
    if (!only_ours(folder) || !only_ours(path)) continue;
    Json record;
    try {
      record = parse_object(read_text_file(path, {path.string()}, kMaxRecordBytes));
    } catch (const std::runtime_error&) {
      continue;
    }
    Invocation command{.folder = bytes_from_latin1(get<std::string>(record, "folder").value_or(""))};
    for (const std::string& word : get_list<std::string>(record, "command")) {
      command.words.push_back(bytes_from_latin1(word));
    }
    for (const auto& [variable, value] : member(record, "environment").items()) {
      command.variables[variable] = bytes_from_latin1(value_of<std::string>(value).value_or(""));
    }
    if (!command.words.empty()) return command;
  }
  return std::nullopt;
}

}  // namespace misstep::capsule

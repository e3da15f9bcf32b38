#include "harness/engine/subjects/program/command.h"

#include <fmt/format.h>
#include <unistd.h>

#include <algorithm>
#include <charconv>
#include <filesystem>
#include <fstream>
#include <set>
#include <sstream>

#include "harness/scenario/most_ranks.h"
#include "harness/support/input_error.h"

namespace misstep::engine::program {
namespace {

using Words = std::vector<std::string>;
using std::filesystem::path;

bool is_python(const std::string& word) {
  const std::string name = path(word).filename().string();
  return name.starts_with("python") && name.find_first_not_of("0123456789.t", 6) == std::string::npos;
}

path locate(const std::string& program, const std::string& directory) {
  if (program.find('/') != std::string::npos) return path(directory) / program;
  const char* search = std::getenv("PATH");
  std::istringstream folders(search != nullptr ? search : "");
  for (std::string folder; std::getline(folders, folder, ':');) {
    if (access((path(folder) / program).c_str(), X_OK) == 0) return path(folder) / program;
  }
  return {};
}

/// The Python that an installed script names in its first line, or else the one beside it.
std::string python_of(const path& script) {
  std::string line;
  std::getline(std::ifstream(script), line);
  if (line.starts_with("#!/") && line.find(' ') == std::string::npos && is_python(line)) return line.substr(2);
  const path neighbour = script.parent_path() / "python";
  return !script.empty() && access(neighbour.c_str(), X_OK) == 0 ? neighbour.string() : "python";
}

/// Fills in the program and the ranks from torchrun's arguments.
void read_torchrun(Words::const_iterator word, Words::const_iterator end, Command& command) {
  static const std::set<std::string> kFlags{
      "--standalone", "-m", "--module", "--no-python", "--run-path", "--use-env", "--virtual-local-rank"};
  command.ranks = 1;
  for (; word != end && word->starts_with('-'); ++word) {
    std::string name = word->substr(0, word->find('='));
    std::ranges::replace(name, '_', '-');
    const bool is_joined = name.size() < word->size();
    const std::string value = is_joined                                   ? word->substr(name.size() + 1)
                              : !kFlags.contains(name) && word + 1 != end ? *++word
                                                                          : "";
    if (name == "-m" || name == "--module") command.program = {"-m"};
    if (name == "--no-python") command.python.clear();
    if (name == "--use-env") command.takes_local_rank = false;
    if (name.starts_with("--nproc")) {
      // For `gpu` or `auto`: two ranks show what more would.
      int ranks = 2;
      std::from_chars(value.data(), value.data() + value.size(), ranks);
      if (ranks < 1 || ranks > kMostRanksInRun)
        throw InputError({fmt::format("{} {}", name, value)},
                         fmt::format("misstep runs from 1 to {} ranks", kMostRanksInRun));
      command.ranks = ranks;
    }
    if (name == "--nnodes" && value != "1" && !value.starts_with("1:")) {
      throw InputError({fmt::format("{} {}", name, value)}, "misstep runs all ranks on this machine", "use --nnodes 1");
    }
  }
  if (word == end) throw InputError({"torchrun"}, "it is given no script to run");
  command.program.insert(command.program.end(), word, end);
}

}  // namespace

Words Command::whole() const {
  Words words = python;
  words.insert(words.end(), program.begin(), program.end());
  return words;
}

Command parse_command(const Words& words, const std::string& directory) {
  Command command;
  if (path(words[0]).filename() == "torchrun") {
    command.python = {python_of(locate(words[0], directory))};
    read_torchrun(words.begin() + 1, words.end(), command);
    return command;
  }
  if (!is_python(words[0])) return {.program = words};

  auto word = words.begin() + 1;
  for (; word != words.end() && word->starts_with('-') && *word != "-m"; ++word) {
    const bool is_short = word->size() > 1 && std::string("WX-").find((*word)[1]) == std::string::npos;
    if (is_short && word->find_first_of("IES") != std::string::npos)
      return {.program = words, .ignores_environment = true};
    if (*word == "-" || (is_short && word->find_first_of("cm") != std::string::npos)) return {.program = words};
    if ((*word == "-W" || *word == "-X") && word + 1 != words.end()) ++word;
  }
  const bool is_module = word != words.end() && *word == "-m";
  if (word == words.end() || (is_module && word + 1 == words.end())) return {.program = words};
  command.python.assign(words.begin(), word);
  if (is_module && (word[1] == "torch.distributed.run" || word[1] == "torch.distributed.launch")) {
    command.takes_local_rank = word[1].ends_with("launch");
    read_torchrun(word + 2, words.end(), command);
  } else {
    command.program.assign(word, words.end());
  }
  return command;
}

}  // namespace misstep::engine::program

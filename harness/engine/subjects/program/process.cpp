#include "harness/engine/subjects/program/process.h"

#include <fcntl.h>
#include <fmt/format.h>
#include <poll.h>
#include <spawn.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <system_error>

#include "harness/support/installation.h"

namespace misstep::engine::program {
namespace {

/// A server that is in the middle of an import cannot kill a case yet. Its keeper will.
constexpr int kDeathMilliseconds = 5'000;

std::vector<char*> pointers_to(std::vector<std::string>& words) {
  std::vector<char*> pointers;
  pointers.reserve(words.size() + 1);
  for (std::string& word : words) pointers.push_back(word.data());
  pointers.push_back(nullptr);
  return pointers;
}

}  // namespace

Process::Process(const std::vector<std::string>& command, const std::filesystem::path& directory,
                 const Variables& variables, const std::filesystem::path& output, const Descriptor& handed_on) {
  std::array<int, 2> ends{-1, -1};
  socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends.data());
  control_ = Descriptor(ends[0], "cannot make a socket");
  const Descriptor theirs(ends[1], "cannot make a socket");

  std::vector<std::string> words{(installation_prefix() / "bin/misstep-keeper").string(), directory.string()};
  words.insert(words.end(), command.begin(), command.end());
  std::vector<std::string> assignments;
  for (char** entry = environ; *entry != nullptr; ++entry) {
    const std::string assignment = *entry;
    if (!variables.contains(assignment.substr(0, assignment.find('=')))) assignments.push_back(assignment);
  }
  for (const auto& [name, value] : variables) assignments.push_back(fmt::format("{}={}", name, value));

  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  posix_spawn_file_actions_adddup2(&actions, theirs.number(), STDIN_FILENO);
  posix_spawn_file_actions_addopen(&actions, STDOUT_FILENO, output.c_str(), O_WRONLY | O_CREAT | O_APPEND, 0600);
  posix_spawn_file_actions_adddup2(&actions, STDOUT_FILENO, STDERR_FILENO);
  if (handed_on) posix_spawn_file_actions_adddup2(&actions, handed_on.number(), 3);
  // In a group of its own, it does not get the terminal's Ctrl-C, and so is still there to clean up.
  posix_spawnattr_t attributes;
  posix_spawnattr_init(&attributes);
  posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETPGROUP);
  const int error = posix_spawn(&keeper_, words[0].c_str(), &actions, &attributes, pointers_to(words).data(),
                                pointers_to(assignments).data());
  posix_spawnattr_destroy(&attributes);
  posix_spawn_file_actions_destroy(&actions);
  if (error != 0) throw std::system_error(error, std::generic_category(), "cannot start " + words[0]);
}

Process::~Process() {
  hang_up();
  if (keeper_ > 0) {
    while (waitpid(keeper_, nullptr, 0) < 0 && errno == EINTR) {
    }
  } else if (!wait_status_) {
    pollfd wait{control_.number(), POLLIN, 0};
    poll(&wait, 1, kDeathMilliseconds);
  }
}

void Process::hang_up() const { shutdown(control_.number(), SHUT_WR); }

void Process::read() {
  const bool open = reader_.read(control_, [&](std::string_view line) {
    if (line.starts_with("exit ")) wait_status_ = std::stoi(std::string(line.substr(5)));
  });
  if (!open && !wait_status_) wait_status_ = W_EXITCODE(127, 0);
}

std::string describe_exit(int wait_status) {
  return WIFSIGNALED(wait_status) ? fmt::format("was killed by signal {}", WTERMSIG(wait_status))
                                  : fmt::format("exited with code {}", WEXITSTATUS(wait_status));
}

}  // namespace misstep::engine::program

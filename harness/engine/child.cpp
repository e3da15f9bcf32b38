#include "harness/engine/child.h"

#include <fcntl.h>
#include <spawn.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <system_error>

namespace misstep::engine {
namespace {

std::vector<std::string> environment_with(const Variables& variables) {
  std::vector<std::string> assignments;
  for (char** entry = environ; *entry != nullptr; ++entry) {
    const std::string assignment = *entry;
    if (!variables.contains(assignment.substr(0, assignment.find('=')))) assignments.push_back(assignment);
  }
  for (const auto& [name, value] : variables) {
    if (value) assignments.push_back(name + '=' + *value);
  }
  return assignments;
}

}  // namespace

Child::Child(std::vector<std::string> words, const Variables& variables, const Wiring& wiring) {
  std::array<int, 2> ends{-1, -1};
  socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends.data());
  socket_ = Descriptor(ends[0], "cannot make a socket");
  const Descriptor theirs(ends[1], "cannot make a socket");
  std::vector<std::string> assignments = environment_with(variables);

  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  posix_spawn_file_actions_adddup2(&actions, theirs.number(), STDIN_FILENO);
  if (!wiring.output.empty()) {
    posix_spawn_file_actions_addopen(&actions, STDOUT_FILENO, wiring.output.c_str(), O_WRONLY | O_CREAT | O_APPEND,
                                     S_IRUSR | S_IWUSR);
    posix_spawn_file_actions_adddup2(&actions, STDOUT_FILENO, STDERR_FILENO);
  }
  if (wiring.handed_on >= 0) posix_spawn_file_actions_adddup2(&actions, wiring.handed_on, kHandedOnDescriptor);
  posix_spawnattr_t attributes;
  posix_spawnattr_init(&attributes);
  if (!wiring.foreground) posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETPGROUP);
  const int error = posix_spawn(&pid_, words[0].c_str(), &actions, &attributes, pointers_to(words).data(),
                                pointers_to(assignments).data());
  posix_spawnattr_destroy(&attributes);
  posix_spawn_file_actions_destroy(&actions);
  if (error != 0) throw std::system_error(error, std::generic_category(), "cannot start " + words[0]);
}

Child::~Child() {
  shutdown(socket_.number(), SHUT_WR);
  while (waitpid(pid_, nullptr, 0) < 0 && errno == EINTR) {
  }
}

std::vector<char*> pointers_to(std::vector<std::string>& words) {
  std::vector<char*> pointers;
  pointers.reserve(words.size() + 1);
  for (std::string& word : words) pointers.push_back(word.data());
  pointers.push_back(nullptr);
  return pointers;
}

}  // namespace misstep::engine

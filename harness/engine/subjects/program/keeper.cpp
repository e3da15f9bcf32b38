// misstep-keeper DIRECTORY COMMAND...
//
// Runs the command, and outlives everything that it starts. Its standard input is a socket to the engine, on which it
// says "exit WAIT_STATUS". When the engine hangs up or dies, it kills every descendant, also those that have left their
// parent or their process group, and then exits.

#include <fcntl.h>
#include <poll.h>
#include <sys/prctl.h>
#include <sys/signalfd.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <csignal>
#include <cstdio>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <sstream>
#include <string>

namespace {

constexpr int kHandedOn = 3;

[[noreturn]] void become(const char* directory, char** command) {
  sigset_t none;
  sigemptyset(&none);
  sigprocmask(SIG_SETMASK, &none, nullptr);
  setpgid(0, 0);
  dup2(open("/dev/null", O_RDONLY | O_CLOEXEC), STDIN_FILENO);
  const bool entered = chdir(directory) == 0;
  if (entered) execvp(command[0], command);
  std::fprintf(stderr, "cannot %s %s: %s\n", entered ? "start" : "enter", entered ? command[0] : directory,
               std::strerror(errno));
  _exit(127);
}

void kill_children() {
  std::error_code ignored;
  for (std::filesystem::directory_iterator entry("/proc", ignored), end; entry != end; entry.increment(ignored)) {
    std::string line;
    std::getline(std::ifstream(entry->path() / "stat"), line);
    // The name, in brackets, may hold anything.
    std::istringstream fields(line.substr(line.rfind(')') + 1));
    std::string state;
    pid_t parent = 0;
    if (fields >> state >> parent && parent == getpid()) kill(std::stoi(line), SIGKILL);
  }
}

}  // namespace

int main(int count, char** words) {  // NOLINT(bugprone-exception-escape)
  if (count < 3) return 2;
  prctl(PR_SET_CHILD_SUBREAPER, 1);
  sigset_t signals;
  sigemptyset(&signals);
  sigaddset(&signals, SIGCHLD);
  sigprocmask(SIG_BLOCK, &signals, nullptr);
  const pid_t child = fork();
  if (child == 0) become(words[1], words + 2);
  close(kHandedOn);

  std::array<pollfd, 2> waits{{{STDIN_FILENO, POLLIN, 0}, {signalfd(-1, &signals, 0), POLLIN, 0}}};
  while (child > 0 && poll(waits.data(), waits.size(), -1) > 0 && waits[0].revents == 0) {
    signalfd_siginfo signal{};
    if (read(waits[1].fd, &signal, sizeof signal) < 0) break;
    int status = 0;
    for (pid_t done = 0; (done = waitpid(-1, &status, WNOHANG)) > 0;) {
      const std::string line = "exit " + std::to_string(status) + '\n';
      if (done == child) send(STDIN_FILENO, line.data(), line.size(), MSG_NOSIGNAL);
    }
  }
  // Each death hands its orphans to this process.
  for (kill_children(); wait(nullptr) > 0;) kill_children();
  return 0;
}

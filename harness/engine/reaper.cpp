// misstep-reaper background|foreground DIRECTORY COMMAND...
//
// Runs the command, and outlives everything that it starts. Its standard input is a socket to the engine, on which it
// says "exit WAIT_STATUS". When the engine hangs up or dies, it kills every descendant, also those that have left their
// parent or their process group, and then exits. It passes SIGTERM on to the command.
//
// In the foreground, the command's input is the descriptor that was handed on. In the background it has none.
// `misstep-reaper sweep FOLDER` removes a folder when the engine has gone.

#include <fcntl.h>
#include <poll.h>
#include <sys/ioctl.h>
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
#include <string_view>

#include "harness/engine/landlock.h"
#include "harness/engine/process.h"
#include "harness/engine/sweeper.h"

namespace {

using misstep::engine::kCannotStart;
using misstep::engine::kHandedOnDescriptor;

constexpr int kWordsBeforeCommand = 3;
constexpr int kFirstToBeKilled = 1000;

void take_terminal() {
  dup2(kHandedOnDescriptor, STDIN_FILENO);
  close(kHandedOnDescriptor);
  std::signal(SIGINT, SIG_DFL);
}

void leave_terminal() {
  setpgid(0, 0);
  dup2(open("/dev/null", O_RDONLY | O_CLOEXEC), STDIN_FILENO);
  // Otherwise a prompt on /dev/tty, as for a password, would stop it for good.
  if (const int terminal = open("/dev/tty", O_RDONLY | O_CLOEXEC | O_NONBLOCK); terminal >= 0)
    ioctl(terminal, TIOCNOTTY);
}

[[noreturn]] void become(bool foreground, const char* directory, char** command) {
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  foreground ? take_terminal() : leave_terminal();
  // The engine ignores it, which exec would pass on.
  std::signal(SIGPIPE, SIG_DFL);
  sigset_t none;
  sigemptyset(&none);
  sigprocmask(SIG_SETMASK, &none, nullptr);
  // If memory runs out after all, the kernel is to kill a run and nothing else of the user's.
  std::ofstream("/proc/self/oom_score_adj") << kFirstToBeKilled;
  const char* writable = std::getenv(misstep::engine::kWritableVariable);
  if (writable != nullptr && !misstep::engine::deny_writes_outside(writable)) {
    std::fprintf(stderr, "cannot start %s: Landlock failed: %s\n", command[0], std::strerror(errno));
    _exit(kCannotStart);
  }
  const bool entered = chdir(directory) == 0;
  if (entered) execvp(command[0], command);
  std::fprintf(stderr, "cannot %s %s: %s\n", entered ? "start" : "enter", entered ? command[0] : directory,
               std::strerror(errno));
  _exit(kCannotStart);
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
  if (count == kWordsBeforeCommand && std::string_view(words[1]) == "sweep") {
    misstep::engine::sweep_after_engine(words[2]);
    return 0;
  }
  if (count <= kWordsBeforeCommand) return kCannotStart;
  prctl(PR_SET_CHILD_SUBREAPER, 1);
  sigset_t signals;
  sigemptyset(&signals);
  // In the foreground it gets the terminal's signals too, and must survive them to clean up.
  for (const int signal : {SIGCHLD, SIGTERM, SIGINT, SIGQUIT, SIGHUP}) sigaddset(&signals, signal);
  sigprocmask(SIG_BLOCK, &signals, nullptr);
  const pid_t child = fork();
  if (child == 0) become(std::string_view(words[1]) == "foreground", words[2], words + kWordsBeforeCommand);
  close(kHandedOnDescriptor);

  std::array<pollfd, 2> waits{{{STDIN_FILENO, POLLIN, 0}, {signalfd(-1, &signals, 0), POLLIN, 0}}};
  bool running = true;
  while (child > 0 && poll(waits.data(), waits.size(), -1) > 0 && waits[0].revents == 0) {
    signalfd_siginfo signal{};
    if (read(waits[1].fd, &signal, sizeof signal) < 0) break;
    if (signal.ssi_signo == SIGTERM && running) kill(child, SIGTERM);
    int status = 0;
    for (pid_t done = 0; (done = waitpid(-1, &status, WNOHANG)) > 0;) {
      if (done != child) continue;
      running = false;
      const std::string line = "exit " + std::to_string(status) + '\n';
      send(STDIN_FILENO, line.data(), line.size(), MSG_NOSIGNAL);
    }
  }
  // Each death hands its orphans to this process.
  for (kill_children(); wait(nullptr) > 0;) kill_children();
  return 0;
}

#include "harness/capsule/child.h"

#include <fcntl.h>
#include <fmt/format.h>
#include <poll.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <cstdlib>
#include <cstring>
#include <functional>
#include <iostream>
#include <sstream>
#include <system_error>

#include "harness/engine/interrupt.h"
#include "harness/support/input_error.h"
#include "harness/support/stopwatch.h"
#include "harness/support/text.h"

namespace misstep::capsule {
namespace {

constexpr int kPollMilliseconds = 10;
constexpr int kGraceMilliseconds = 3000;
constexpr int kCannotStart = 127;

pid_t start_child(const Command& command, const std::function<void()>& prepare) {
  std::cout.flush();
  const pid_t child = fork();
  if (child < 0) throw std::system_error(errno, std::generic_category(), "cannot start a process");
  if (child > 0) return child;
  try {
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    std::signal(SIGPIPE, SIG_DFL);
    prepare();
    become(command);
  } catch (const std::exception& error) {
    std::cerr << "error: " << error.what() << '\n';
  }
  _exit(kCannotStart);
}

/// It stays a zombie, so that its number, which is its group's too, cannot be given to another process yet.
bool has_ended(pid_t child) {
  siginfo_t info{};
  return waitid(P_PID, child, &info, WEXITED | WNOHANG | WNOWAIT) != 0 || info.si_pid != 0;
}

}  // namespace

void become(const Command& command) {
  if (!command.folder.empty() && chdir(command.folder.c_str()) != 0) {
    throw InputError({command.folder.string()}, std::string("cannot work in this folder: ") + std::strerror(errno));
  }
  for (const auto& [name, value] : command.variables) {
    value ? setenv(name.c_str(), value->c_str(), 1) : unsetenv(name.c_str());
  }
  std::vector<std::string> words = command.words;
  std::vector<char*> arguments;
  arguments.reserve(words.size() + 1);
  for (std::string& word : words) arguments.push_back(word.data());
  arguments.push_back(nullptr);
  execvp(arguments[0], arguments.data());
  const std::string cause = std::strerror(errno);
  throw InputError({shell_word(words[0])}, "cannot be started: " + cause,
                   words[0].ends_with(".py") ? "name the interpreter too: -- python " + shell_word(words[0]) : "");
}

void require_program(const Command& command) {
  const std::string& program = command.words.front();
  const auto runs = [](const std::filesystem::path& path) {
    std::error_code ignored;
    return access(path.c_str(), X_OK) == 0 && !std::filesystem::is_directory(path, ignored);
  };
  const char* variable = std::getenv("PATH");
  std::istringstream folders(variable != nullptr ? variable : "/bin:/usr/bin");
  if (program.find('/') != std::string::npos) {
    if (runs(command.folder / program)) return;
  } else {
    for (std::string folder; std::getline(folders, folder, ':');) {
      if (runs(std::filesystem::path(folder) / program)) return;
    }
  }
  throw InputError({shell_word(program)}, "there is no such program");
}

Ending run_quietly(const Command& command, const std::filesystem::path& log, const std::filesystem::path& done,
                   std::optional<double> timeout_seconds) {
  const pid_t child = start_child(command, [&] {
    setsid();
    dup2(open("/dev/null", O_RDONLY), STDIN_FILENO);
    dup2(open(log.c_str(), O_WRONLY | O_CREAT | O_TRUNC | O_APPEND, 0600), STDOUT_FILENO);
    dup2(STDOUT_FILENO, STDERR_FILENO);
  });
  const Stopwatch watch;
  Ending ending;
  pollfd interrupt{engine::interrupt_descriptor(), POLLIN, 0};
  while (!has_ended(child) && !engine::interrupted() && !std::filesystem::exists(done) && !ending.timed_out) {
    poll(&interrupt, 1, kPollMilliseconds);
    ending.timed_out = timeout_seconds && watch.seconds() > *timeout_seconds;
  }
  if (engine::interrupted()) {
    // It may be misstep itself, which has processes and folders of its own to clear away.
    kill(child, SIGTERM);
    for (int waited = 0; waited < kGraceMilliseconds && !has_ended(child); waited += kPollMilliseconds) {
      poll(nullptr, 0, kPollMilliseconds);
    }
  }
  kill(-child, SIGKILL);
  kill(child, SIGKILL);
  int status = 0;
  waitpid(child, &status, 0);
  if (engine::interrupted()) throw engine::Interrupted{};
  ending.text = WIFEXITED(status) ? fmt::format("exited with code {}", WEXITSTATUS(status))
                                  : fmt::format("was killed by signal {}", WTERMSIG(status));
  return ending;
}

void run_interactively(const Command& command) {
  const auto handler = std::signal(SIGINT, SIG_IGN);
  const pid_t child = start_child(command, [] { std::signal(SIGINT, SIG_DFL); });
  pollfd interrupt{engine::interrupt_descriptor(), POLLIN, 0};
  while (!has_ended(child) && !engine::interrupted()) poll(&interrupt, 1, kPollMilliseconds);
  kill(child, SIGKILL);
  waitpid(child, nullptr, 0);
  std::signal(SIGINT, handler);
}

}  // namespace misstep::capsule

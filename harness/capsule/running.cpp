#include "harness/capsule/running.h"

#include <poll.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <csignal>
#include <cstdlib>
#include <cstring>
#include <iostream>
#include <sstream>
#include <system_error>

#include "harness/engine/interrupt.h"
#include "harness/support/input_error.h"
#include "harness/support/stopwatch.h"
#include "harness/support/text.h"

namespace misstep::capsule {
namespace {

/// How soon a file that has appeared is noticed.
constexpr int kPollMilliseconds = 10;
/// Time for an interrupted misstep to kill its ranks and delete its folders.
constexpr int kGraceMilliseconds = 3000;

/// Until the process ends, the user interrupts, or that time is over.
void wait_for(engine::Process& process, int milliseconds) {
  std::array<pollfd, 2> waits{{{process.descriptor(), POLLIN, 0}, {engine::interrupt_descriptor(), POLLIN, 0}}};
  if (poll(waits.data(), waits.size(), milliseconds) > 0 && waits[0].revents != 0) process.read();
}

}  // namespace

void become(const Invocation& command) {
  if (!command.folder.empty() && chdir(command.folder.c_str()) != 0) {
    throw InputError({command.folder.string()}, std::string("cannot work in this folder: ") + std::strerror(errno));
  }
  for (const auto& [name, value] : command.variables) {
    value ? setenv(name.c_str(), value->c_str(), 1) : unsetenv(name.c_str());
  }
  std::vector<std::string> words = command.words;
  execvp(words[0].c_str(), engine::pointers_to(words).data());
  const std::string cause = std::strerror(errno);
  throw InputError({shell_word(words[0])}, "cannot be started: " + cause,
                   words[0].ends_with(".py") ? "name the interpreter too: -- python " + shell_word(words[0]) : "");
}

void require_program(const Invocation& command) {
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

Ending run_quietly(const Invocation& command, const std::filesystem::path& log, const std::filesystem::path& done,
                   std::optional<double> timeout_seconds, void (*require_room)()) {
  std::filesystem::remove(log);
  engine::Process process(command, log);
  const Stopwatch watch;
  const auto goes_on = [&] {
    return !process.wait_status() && !engine::interrupted() && !std::filesystem::exists(done);
  };
  while (goes_on()) {
    if (timeout_seconds && watch.seconds() > *timeout_seconds) return {.timed_out = true};
    if (require_room != nullptr) require_room();
    wait_for(process, kPollMilliseconds);
  }
  if (engine::interrupted()) {
    // It may be misstep itself, which has processes and folders of its own to clear away.
    process.terminate();
    pollfd exit{process.descriptor(), POLLIN, 0};
    if (!process.wait_status()) poll(&exit, 1, kGraceMilliseconds);
    throw engine::Interrupted{};
  }
  return {.text = process.wait_status() ? engine::describe_exit(*process.wait_status()) : ""};
}

void run_interactively(const Invocation& command) {
  std::cout.flush();
  const auto handler = std::signal(SIGINT, SIG_IGN);
  engine::Process process(command, engine::OnTerminal{});
  while (!process.wait_status() && !engine::interrupted()) wait_for(process, -1);
  std::signal(SIGINT, handler);
}

}  // namespace misstep::capsule

#include "harness/engine/process.h"

#include <fcntl.h>
#include <fmt/format.h>
#include <poll.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <utility>

#include "harness/support/assert.h"
#include "harness/support/installation.h"

namespace misstep::engine {
namespace {

/// A server that is in the middle of an import cannot kill a case yet. Its reaper will.
constexpr int kDeathMilliseconds = 5'000;

std::vector<std::string> under_reaper(const char* mode, const Invocation& invocation) {
  std::vector<std::string> words{(installation_prefix() / "bin/misstep-reaper").string(), mode,
                                 invocation.folder.empty() ? "." : invocation.folder.string()};
  words.insert(words.end(), invocation.words.begin(), invocation.words.end());
  return words;
}

}  // namespace

Process::Process(const Invocation& invocation, const std::filesystem::path& output, const Descriptor& handed_on) {
  reaper_.emplace(under_reaper("background", invocation), invocation.variables,
                  Wiring{.output = output, .handed_on = handed_on.number()});
}

Process::Process(const Invocation& invocation, OnTerminal /*tag*/) {
  const Descriptor input(fcntl(STDIN_FILENO, F_DUPFD_CLOEXEC, kHandedOnDescriptor), "standard input");
  reaper_.emplace(under_reaper("foreground", invocation), invocation.variables,
                  Wiring{.handed_on = input.number(), .foreground = true});
}

Process::Process(Descriptor connection) : connection_(std::move(connection)) {
  if (!connection_) wait_status_ = W_EXITCODE(kCannotStart, 0);
}

Process::~Process() {
  if (reaper_ || wait_status_) return;
  hang_up();
  pollfd wait{connection_.number(), POLLIN, 0};
  poll(&wait, 1, kDeathMilliseconds);
}

void Process::terminate() const {
  MISSTEP_ASSERT(reaper_.has_value());
  kill(reaper_->pid(), SIGTERM);
}

void Process::hang_up() const { shutdown(control().number(), SHUT_WR); }

void Process::read() {
  constexpr std::string_view kExit = "exit ";
  const bool open = reader_.read(control(), [&](std::string_view line) {
    if (line.starts_with(kExit)) wait_status_ = std::stoi(std::string(line.substr(kExit.size())));
  });
  if (!open && !wait_status_) wait_status_ = W_EXITCODE(kCannotStart, 0);
}

std::string describe_exit(int wait_status) {
  return WIFSIGNALED(wait_status) ? fmt::format("was killed by signal {}", WTERMSIG(wait_status))
                                  : fmt::format("exited with code {}", WEXITSTATUS(wait_status));
}

}  // namespace misstep::engine

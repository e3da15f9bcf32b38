#include "harness/engine/subjects/builtin/worker.h"

#include <fmt/format.h>
#include <poll.h>
#include <sys/socket.h>
#include <sys/wait.h>

#include <array>
#include <csignal>
#include <cstdlib>
#include <sstream>
#include <stdexcept>

#include "harness/engine/interrupt.h"
#include "harness/support/worker_environment.h"

namespace misstep::engine {
namespace {

/// Loading a CUDA LibTorch from a cold disk, or over a network, can take this long.
constexpr int kStartMilliseconds = 120'000;
/// Killing and reaping ranks takes milliseconds. A worker that needs longer is stuck, and is killed with them.
constexpr int kExitMilliseconds = 3'000;

Variables variables_for(const std::filesystem::path& program) {
  const WorkerEnvironment environment(program);
  Variables variables;
  for (char* const* entry = environment.entries(); *entry != nullptr; ++entry) {
    const std::string_view assignment = *entry;
    const std::size_t equals = assignment.find('=');
    if (equals != std::string_view::npos)
      variables.emplace(assignment.substr(0, equals), assignment.substr(equals + 1));
  }
  return variables;
}

}  // namespace

Worker::Process::Process(const std::filesystem::path& program)
    : child({program.string(), "--serve"}, variables_for(program)) {}

Worker::Process::~Process() {
  // Left to itself, the worker reaps its ranks. Killed, it would leave that to init.
  const Descriptor& socket = child.socket();
  shutdown(socket.number(), SHUT_WR);
  LineReader reader;
  pollfd wait{socket.number(), POLLIN, 0};
  while (may_have_ranks && poll(&wait, 1, kExitMilliseconds) != 0 && reader.read(socket, [](std::string_view) {})) {
  }
  kill(-child.pid(), SIGKILL);
}

Worker::Worker(const std::filesystem::path& program) : process_(program) {
  constexpr std::string_view kReady = "ready ";
  while (torch_version_.empty()) {
    wait_until_readable();
    read_lines(
        [&](std::string_view line) { torch_version_ = line.starts_with(kReady) ? line.substr(kReady.size()) : ""; });
  }
  process_.may_have_ranks = true;
}

std::optional<std::string> Worker::lack_of_gpu() {
  if (!gpu_answer_) tell("gpus");
  while (!gpu_answer_) {
    wait_until_readable();
    read_exits([&](int /*rank*/, int status) { gpu_answer_ = WIFEXITED(status) ? WEXITSTATUS(status) : 1; });
  }
  if (*gpu_answer_ > 1) return std::nullopt;
  return *gpu_answer_ == 0 ? "this misstep was built without CUDA" : "no GPU was found";
}

void Worker::start_ranks(const history::RunFolder& folder, int ranks, bool record_tapes) {
  tell(fmt::format("run {} {:d} {}", ranks, record_tapes, folder.path.string()));
}

void Worker::kill_rank(int rank) { tell(fmt::format("kill {}", rank)); }

void Worker::read_exits(const std::function<void(int, int)>& on_exit) {
  read_lines([&](std::string_view line) {
    std::istringstream words{std::string(line)};
    std::string word;
    int rank = 0;
    int status = 0;
    if (words >> word >> rank >> status && word == "exit") on_exit(rank, status);
  });
}

void Worker::tell(const std::string& line) const {
  if (!process_.child.socket().send(line + '\n')) throw std::runtime_error("the worker process has died");
}

void Worker::wait_until_readable() const {
  std::array<pollfd, 2> waits{{{descriptor(), POLLIN, 0}, {interrupt_descriptor(), POLLIN, 0}}};
  if (poll(waits.data(), waits.size(), kStartMilliseconds) == 0)
    throw std::runtime_error("the worker process does not answer");
  if (interrupted()) throw Interrupted{};
}

void Worker::read_lines(const std::function<void(std::string_view)>& on_line) {
  if (!reader_.read(process_.child.socket(), on_line)) throw std::runtime_error("the worker process has died");
}

std::filesystem::path default_worker_program() {
  const char* chosen = std::getenv("MISSTEP_WORKER");
  return chosen != nullptr ? chosen
                           : std::filesystem::read_symlink("/proc/self/exe").replace_filename("misstep-worker");
}

}  // namespace misstep::engine

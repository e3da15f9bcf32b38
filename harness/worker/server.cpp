// This process has LibTorch loaded, and must never start a thread or touch CUDA: a forked rank would inherit neither.

#include "harness/worker/server.h"

#include <fcntl.h>
#include <malloc.h>
#include <poll.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/signalfd.h>
#include <sys/wait.h>
#include <torch/version.h>
#include <unistd.h>

#include <array>
#include <csignal>
#include <fstream>
#include <iostream>
#include <map>
#include <sstream>
#include <tuple>

#include "harness/history/run_folder.h"
#include "harness/scenario/scenario_json.h"
#include "harness/support/descriptor.h"
#include "harness/support/text.h"
#include "harness/worker/rank.h"
#include "harness/worker/tape.h"

namespace misstep::worker {
namespace {

/// The count travels in an exit code, which has eight bits.
constexpr int kMostGpus = 200;
/// The highest threshold that glibc accepts. Smaller blocks come from the heap.
constexpr int kMmapThresholdBytes = 32 << 20;
/// More than a batch of the built-in workloads frees, so that the heap does not shrink between two.
constexpr int kTrimThresholdBytes = 1 << 30;

/// Longer than any scenario may take: the engine decides when a wait is hopeless, and Gloo must not.
constexpr std::chrono::hours kNoTimeout{24 * 14};

void become_rank(const history::RunFolder& folder, int rank, bool records_tape, const Gpus& gpus) {
  const Descriptor log(open(folder.output(rank).c_str(), O_WRONLY | O_CREAT | O_TRUNC, 0600), "log");
  dup2(log.number(), STDOUT_FILENO);
  dup2(log.number(), STDERR_FILENO);
  const auto link = probe::link_to_engine(folder, rank);

  // These outlive the run: closing a connection early would fail a peer that is still finishing a collective.
  std::unique_ptr<Communicator> peers;
  std::optional<TapeRecorder> tape;
  try {
    const std::string source = folder.scenario().string();
    Scenario scenario = read_scenario(parse_document(read_text_file(source, {source}, UINTMAX_MAX), source));
    if (records_tape) tape.emplace(folder.tape(rank), scenario, rank);
    std::ifstream spent(folder.spent_faults());
    for (std::size_t index = 0; spent >> index;) scenario.faults.at(index).batch = {.listed = {-1}};
    run_rank({scenario, rank, *link, folder.checkpoints(),
              [&](at::Device device) -> Communicator& {
                peers = connect_locally(folder.store(), rank, scenario.trainer.ranks, device, kNoTimeout);
                return tape ? tape->record(*peers) : *peers;
              },
              gpus});
  } catch (const std::exception& error) {
    const std::string cause = error.what();
    link->record(history::End{history::Ending::error, cause.substr(0, cause.find('\n'))});
  }
  link->halt();
}

class Server {
 public:
  explicit Server(const Gpus& gpus) : gpus_(gpus), engine_(dup(STDIN_FILENO), "standard input") {
    sigset_t signals;
    sigemptyset(&signals);
    sigaddset(&signals, SIGCHLD);
    std::signal(SIGCHLD, SIG_DFL);
    sigprocmask(SIG_BLOCK, &signals, nullptr);
    deaths_ = Descriptor(signalfd(-1, &signals, SFD_CLOEXEC), "signalfd");
  }

  void run() {
    LineReader reader;
    for (bool open = engine_.send("ready " TORCH_VERSION "\n"); open;) {
      std::array<pollfd, 2> waits{{{engine_.number(), POLLIN, 0}, {deaths_.number(), POLLIN, 0}}};
      poll(waits.data(), waits.size(), -1);
      if (waits[1].revents != 0) report_deaths();
      if (waits[0].revents != 0) open = reader.read(engine_, [this](std::string_view line) { obey(line); });
    }
    for (const auto& [pid, rank] : ranks_) kill(pid, SIGKILL);
    for (const auto& [pid, rank] : ranks_) waitpid(pid, nullptr, 0);
  }

 private:
  void obey(std::string_view line) {
    std::istringstream words{std::string(line)};
    std::string command;
    int number = 0;
    words >> command >> number;
    if (command == "gpus") {
      // Asking initialises CUDA, so a child does.
      spawn(-1, [this] { _exit(gpus_.built_in ? 1 + std::min(gpus_.count(), kMostGpus) : 0); });
    } else if (command == "kill") {
      for (const auto& [pid, rank] : ranks_) {
        if (rank == number) kill(pid, SIGKILL);
      }
    } else if (command == "run") {
      bool records_tape = false;
      std::string folder;
      std::getline(words >> records_tape >> std::ws, folder);
      for (int rank = 0; rank < number; ++rank) spawn(rank, [&] { become_rank({folder}, rank, records_tape, gpus_); });
    }
  }

  void spawn(int rank, const std::function<void()>& body) {
    const pid_t server = getpid();
    const pid_t pid = fork();
    if (pid < 0) throw std::system_error(errno, std::generic_category(), "cannot start a rank");
    if (pid > 0) {
      ranks_[pid] = rank;
      return;
    }
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    if (getppid() != server) _exit(1);
    const rlimit no_core_dump{};
    setrlimit(RLIMIT_CORE, &no_core_dump);
    // The engine sees the end of this process by its socket, which no rank may therefore hold open.
    close(STDIN_FILENO);
    engine_ = Descriptor(open("/dev/null", O_RDONLY), "/dev/null");
    try {
      body();
    } catch (const std::exception& error) {
      std::cerr << error.what() << '\n';
    }
    _exit(1);
  }

  void report_deaths() {
    signalfd_siginfo ignored;
    if (read(deaths_.number(), &ignored, sizeof ignored) < 0) return;
    int status = 0;
    for (pid_t pid = 0; (pid = waitpid(-1, &status, WNOHANG)) > 0; ranks_.erase(pid)) {
      // If the engine has gone, the next read says so.
      std::ignore = engine_.send("exit " + std::to_string(ranks_[pid]) + " " + std::to_string(status) + "\n");
    }
  }

  Gpus gpus_;
  Descriptor engine_;
  Descriptor deaths_;
  std::map<pid_t, int> ranks_;
};

}  // namespace

void serve(const Gpus& gpus) {
  // By default glibc hands each batch's memory back to the kernel, and faults it in again for the next.
  mallopt(M_MMAP_THRESHOLD, kMmapThresholdBytes);
  mallopt(M_TRIM_THRESHOLD, kTrimThresholdBytes);
  Server(gpus).run();
}

}  // namespace misstep::worker

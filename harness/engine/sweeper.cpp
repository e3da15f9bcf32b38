#include "harness/engine/sweeper.h"

#include <sys/stat.h>
#include <unistd.h>

#include <chrono>
#include <csignal>
#include <ctime>
#include <string>
#include <thread>

#include "harness/support/temporary_folder.h"

namespace misstep::engine {
namespace {

namespace fs = std::filesystem;

/// After a SIGKILL the programs die at the same time as this begins, and may write for a moment longer.
constexpr int kAttempts = 50;
constexpr std::chrono::milliseconds kPause{100};

/// LLVM's and Intel's OpenMP keep a file in shared memory for each process, and remove it only at an orderly exit.
void remove_openmp_leftovers(std::time_t since) {
  constexpr std::string_view kStart = "__KMP_REGISTERED_LIB_";
  std::error_code error;
  for (fs::directory_iterator entry("/dev/shm", error), end; !error && entry != end; entry.increment(error)) {
    const std::string name = entry->path().filename();
    struct stat status{};
    if (!name.starts_with(kStart) || lstat(entry->path().c_str(), &status) != 0) continue;
    const auto owner = static_cast<pid_t>(std::strtol(name.c_str() + kStart.size(), nullptr, 10));
    if (status.st_uid == getuid() && status.st_mtime >= since && owner > 0 && kill(owner, 0) != 0 && errno == ESRCH)
      unlink(entry->path().c_str());
  }
}

}  // namespace

void sweep_after_engine(const fs::path& scratch) {
  // File times come from a clock that may be a tick behind.
  const std::time_t start = std::time(nullptr) - 1;
  for (const int signal : {SIGTERM, SIGINT, SIGQUIT, SIGHUP}) std::signal(signal, SIG_IGN);
  for (char byte = 0; read(STDIN_FILENO, &byte, 1) > 0;) {
  }
  for (int attempt = 0; attempt < kAttempts && !remove_tree(scratch); ++attempt) std::this_thread::sleep_for(kPause);
  remove_openmp_leftovers(start);
}

}  // namespace misstep::engine

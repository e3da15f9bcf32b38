#pragma once

// The engine's end of misstep-worker, a process that has loaded LibTorch once and forks ranks on request.
//
// They talk in lines, over a socket:
//   worker: ready TORCH_VERSION
//   engine: run RANKS TAPE FOLDER    forks the ranks
//   engine: kill RANK
//   engine: gpus                     forks "rank" -1, whose exit code is 0 without CUDA and otherwise 1 + the GPUs
//   worker: exit RANK WAIT_STATUS
// When the socket closes, the worker kills its ranks and exits, so nothing outlives the engine however that ends.

#include <filesystem>
#include <functional>
#include <optional>
#include <string>

#include "harness/engine/child.h"
#include "harness/history/run_folder.h"
#include "harness/support/descriptor.h"

namespace misstep::engine {

/// Failures throw std::runtime_error, after which the worker is of no more use. An interrupt throws Interrupted.
class Worker {
 public:
  /// Returns once the worker is ready.
  explicit Worker(const std::filesystem::path& program);

  [[nodiscard]] const std::string& torch_version() const { return torch_version_; }
  /// Why nothing can run on a GPU, or nothing if it can.
  std::optional<std::string> lack_of_gpu();

  void start_ranks(const history::RunFolder& folder, int ranks, bool record_tapes);
  void kill_rank(int rank);
  /// To poll before `read_exits`.
  [[nodiscard]] int descriptor() const { return process_.child.socket().number(); }
  void read_exits(const std::function<void(int rank, int wait_status)>& on_exit);

 private:
  struct Process {
    explicit Process(const std::filesystem::path& program);
    ~Process();
    Process(const Process&) = delete;
    Process& operator=(const Process&) = delete;

    Child child;
    bool may_have_ranks = false;
  };

  void tell(const std::string& line) const;
  void wait_until_readable() const;
  void read_lines(const std::function<void(std::string_view)>& on_line);

  Process process_;
  LineReader reader_;
  std::string torch_version_;
  std::optional<int> gpu_answer_;
};

/// MISSTEP_WORKER if it is set, and otherwise the misstep-worker beside this executable.
std::filesystem::path default_worker_program();

}  // namespace misstep::engine

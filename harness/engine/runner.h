#pragma once

#include <filesystem>
#include <memory>
#include <optional>
#include <string>

#include "harness/checker/result.h"
#include "harness/engine/scratch.h"
#include "harness/engine/subjects/builtin/run.h"
#include "harness/engine/subjects/builtin/worker.h"
#include "harness/history/history.h"

namespace misstep::engine {

namespace program {
class Subject;
}

/// Whole or not at all. Throws std::system_error.
void copy_whole(const std::filesystem::path& from, const std::filesystem::path& to);
/// With all of its runs, and likewise.
void write_whole(const history::History& history, const std::filesystem::path& to);

/// Turns each memory limit that is a multiple of the clean run's peak into bytes.
void resolve_of_peak(std::vector<Fault>& faults, std::int64_t peak_bytes);

/// Gives each preemption that names no grace period the one that suits windows of this many batches.
void resolve_grace(std::vector<Fault>& faults, std::int64_t window);

/// Where to keep a run's files. Each name is `stem` and an ending.
struct Keep {
  std::filesystem::path stem;
  bool tapes = false;

  [[nodiscard]] std::filesystem::path with(const std::string& ending) const { return stem.string() + ending; }
  [[nodiscard]] std::filesystem::path history() const { return with(".jsonl"); }
};

/// Runs and judges scenarios, one after another, on a worker that it starts when it first needs one.
class Runner {
 public:
  explicit Runner(std::filesystem::path worker_program) : program_(std::move(worker_program)) {}

  /// Makes the reference runs too. A failure of the harness becomes the status `error`. Throws only Interrupted.
  Result run(const Scenario& scenario, const std::optional<Keep>& keep = std::nullopt);

  Worker& worker();
  /// Empty until a worker has started.
  [[nodiscard]] const std::string& torch_version() const { return torch_version_; }

 private:
  Result run_or_throw(Scenario scenario, const std::optional<Keep>& keep);
  history::RunFolder execute(const Scenario& scenario, const TemporaryFolder& folder, Extras extras = {});

  std::filesystem::path program_;
  std::optional<Worker> worker_;
  std::shared_ptr<program::Subject> program_subject_;  ///< The last, which the next scenario may well have too.
  std::string torch_version_;
};

}  // namespace misstep::engine

#include "harness/engine/runner.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <fstream>
#include <utility>

#include "harness/checker/checker.h"
#include "harness/engine/subjects/builtin/run.h"
#include "harness/engine/subjects/program/subject.h"
#include "trainer/storage/atomic_file.h"

namespace misstep::engine {
namespace {

namespace fs = std::filesystem;
using history::History;

void keep_files(const history::RunFolder& run, int ranks, const Keep& keep) {
  copy_whole(run.history(), keep.history());
  for (int rank = 0; rank < ranks; ++rank) {
    if (fs::exists(run.tape(rank))) copy_whole(run.tape(rank), keep.with(fmt::format(".rank{}.tape", rank)));
  }
  if (!fs::exists(run.checkpoints())) return;
  fs::create_directories(keep.with(".checkpoints"));
  for (const fs::directory_entry& file : fs::directory_iterator(run.checkpoints())) {
    copy_whole(file, keep.with(".checkpoints") / file.path().filename());
  }
}

}  // namespace

void copy_whole(const fs::path& from, const fs::path& to) {
  std::ifstream input(from, std::ios::binary);
  AtomicFile output(to);
  for (char block[1 << 16]; input.read(block, sizeof block) || input.gcount() > 0;) {
    output.write({block, static_cast<std::size_t>(input.gcount())});
  }
  output.commit();
}

void write_whole(const History& history, const fs::path& to) {
  AtomicFile output(to);
  history.write([&](std::string_view text) { output.write(text); });
  output.commit();
}

void resolve_of_peak(std::vector<Fault>& faults, std::int64_t peak_bytes) {
  constexpr double kMostBytes = 1e15;  // That a scenario may name.
  for (Fault& fault : faults) {
    if (!fault.of_peak) continue;
    const double bytes = std::ceil(*std::exchange(fault.of_peak, std::nullopt) * static_cast<double>(peak_bytes));
    fault.bytes = {static_cast<std::int64_t>(std::clamp(bytes, 1.0, kMostBytes))};
  }
}

void resolve_grace(std::vector<Fault>& faults, std::int64_t window) {
  // A loop may finish its window, and need another for its ranks to agree.
  for (Fault& fault : faults) {
    if (fault.kind == FaultKind::preempt) fault.grace = fault.grace.value_or(2 * window + 1);
  }
}

Worker& Runner::worker() {
  if (!worker_) torch_version_ = worker_.emplace(program_).torch_version();
  return *worker_;
}

Result Runner::run(const Scenario& scenario, const std::optional<Keep>& keep) {
  try {
    return run_or_throw(scenario, keep);
  } catch (const std::exception& error) {
    return checker::not_run(scenario, Status::error, error.what());
  }
}

history::RunFolder Runner::execute(const Scenario& scenario, const TemporaryFolder& folder, Extras extras) {
  history::RunFolder run{folder.path()};
  try {
    supervise(worker(), scenario, run, extras);
  } catch (...) {
    // Its ranks may still be running, and must be gone before their folder is.
    worker_.reset();
    throw;
  }
  return run;
}

Result Runner::run_or_throw(Scenario scenario, const std::optional<Keep>& keep) {
  if (scenario.program) {
    program_subject_ = program::Subject::of(scenario);
    program::Judged judged = program_subject_->run(std::move(scenario), program::RunAs::scenario);
    if (keep && judged.record) write_whole(judged.record->history, keep->history());
    if (torch_version_.empty()) torch_version_ = program_subject_->torch_version();
    return std::move(judged.result);
  }
  if (scenario.device == DeviceKind::cuda) {
    if (const auto lack = worker().lack_of_gpu())
      return checker::not_run(scenario, Status::skipped, "it needs a GPU, and " + *lack);
  }

  resolve_grace(scenario.faults, scenario.trainer.accumulation);
  if (!scenario.trainer.checkpoint && std::ranges::any_of(scenario.faults, relaunches, &Fault::kind)) {
    scenario.trainer.checkpoint = CheckpointPolicy{};
  }

  if (std::ranges::any_of(scenario.faults, [](const Fault& fault) { return fault.of_peak.has_value(); })) {
    Scenario clean = scenario;
    clean.faults.clear();
    clean.defect.reset();
    const ScratchFolder folder;
    const Result measured = checker::check(clean, History::from_file(execute(clean, folder).history()));
    if (!measured.outcome) return checker::not_run(scenario, Status::error, measured.problems.front());
    if (measured.outcome != Outcome::completed && measured.outcome != Outcome::stopped) {
      Result result = checker::not_run(scenario, Status::inconclusive,
                                       fmt::format("of_peak has no peak to go by: the clean run ended in {} ({})",
                                                   name_of(*measured.outcome), measured.reason));
      result.outcome = measured.outcome;
      return result;
    }
    resolve_of_peak(scenario.faults, measured.peak_bytes);
  }

  const ScratchFolder first_folder;
  const history::RunFolder first = execute(scenario, first_folder, {.tapes = keep && keep->tapes, .reference = true});
  if (keep) keep_files(first, scenario.trainer.ranks, *keep);
  History history = History::from_file(first.history());
  const auto outcome = checker::outcome_of(scenario, history);
  if (!scenario.rerun || !outcome || outcome == Outcome::timeout) return checker::check(scenario, history);

  const ScratchFolder second_folder;
  const history::RunFolder second = execute(scenario, second_folder);
  if (keep) copy_whole(second.history(), keep->with(".rerun.jsonl"));
  history.add_run(history::Role::rerun, History::from_file(second.history()));
  if (keep) write_whole(history, keep->history());
  return checker::check(scenario, history);
}

}  // namespace misstep::engine

#include "harness/engine/subjects/builtin/run.h"

#include <fmt/format.h>

#include <algorithm>
#include <fstream>
#include <set>
#include <utility>
#include <vector>

#include "harness/engine/process.h"
#include "harness/engine/supervisor.h"
#include "harness/history/codec.h"
#include "harness/scenario/scenario_json.h"
#include "harness/support/assert.h"
#include "harness/support/text.h"

namespace misstep::engine {
namespace {

/// Holds an error's message, and keeps a dumped tensor out of a rank's reason.
constexpr std::size_t kLastLineBytes = 300;

std::string last_line_of(const std::filesystem::path& path) {
  std::ifstream file(path);
  std::string last;
  for (std::string line; std::getline(file, line);) {
    if (!trim(line).empty()) last = trim(line).substr(0, kLastLineBytes);
  }
  return last;
}

void flush_or_throw(std::ostream& file, const std::filesystem::path& path) {
  if (!file.flush()) throw std::system_error(errno, std::generic_category(), path.string());
}

/// The ranks that the worker has forked for one launch.
class ForkedRanks : public RankProcesses {
 public:
  ForkedRanks(Worker& worker, const history::RunFolder& folder, int ranks)
      : worker_(worker), folder_(folder), wait_statuses_(ranks) {}

  [[nodiscard]] std::vector<int> descriptors() const override { return {worker_.descriptor()}; }

  void read(std::size_t /*index*/) override {
    worker_.read_exits([this](int rank, int status) { note_exit(rank, status); });
  }

  [[nodiscard]] bool all_exited() const override {
    return std::ranges::all_of(wait_statuses_, [](const std::optional<int>& status) { return status.has_value(); });
  }

  [[nodiscard]] std::optional<history::End> end_of(int rank, Contact contact, const RankRecord& record) const override {
    const std::optional<int>& status = wait_statuses_[rank];
    if (!status) return std::nullopt;
    std::string reason = fmt::format("rank {} {}", rank, describe_exit(*status));
    if (const std::string said = record.awaits_kill() ? "" : last_line_of(folder_.output(rank)); !said.empty())
      reason += ": " + said;
    return history::End{contact == Contact::none_yet ? history::Ending::error : history::Ending::crashed, reason};
  }

 private:
  void note_exit(int rank, int status) {
    MISSTEP_ASSERT(!wait_statuses_.at(rank));
    wait_statuses_[rank] = status;
  }

  Worker& worker_;
  const history::RunFolder& folder_;
  std::vector<std::optional<int>> wait_statuses_;
};

struct LaunchEnd {
  bool gave_no_verdict = false;
  std::set<std::int64_t> restarts;
};

/// Appends the ranks' events to `file`, each after `launch`.
LaunchEnd run_launch(Worker& worker, const Scenario& scenario, const history::RunFolder& folder, bool record_tapes,
                     const std::optional<history::Launch>& launch, std::ostream& file) {
  const int ranks = scenario.trainer.ranks;
  std::vector<RankSocket> sockets;
  sockets.reserve(ranks);
  for (int rank = 0; rank < ranks; ++rank) sockets.push_back({listen_at(folder.socket(rank)), rank});
  ForkedRanks processes(worker, folder, ranks);
  Supervisor supervisor(processes, std::move(sockets), folder,
                        {.ranks = ranks, .timeout_seconds = scenario.timeout, .ranks_await_kill = true});

  worker.start_ranks(folder, ranks, record_tapes);
  supervisor.run();
  for (int rank = 0; rank < ranks; ++rank) worker.kill_rank(rank);
  supervisor.await_deaths();
  MISSTEP_ASSERT(supervisor.ranks() == ranks);

  supervisor.write_events(file, launch);
  flush_or_throw(file, folder.history());
  for (int rank = 0; rank < ranks; ++rank) std::filesystem::remove(folder.socket(rank));
  std::filesystem::remove(folder.board());
  std::filesystem::remove(folder.store());
  return {supervisor.gave_no_verdict(), supervisor.restarts()};
}

}  // namespace

void supervise(Worker& worker, const Scenario& scenario, const history::RunFolder& folder, Extras extras) {
  const std::string plan = to_json(scenario);
  std::ofstream plan_file(folder.scenario());
  flush_or_throw(plan_file << plan, folder.scenario());
  std::ofstream file(folder.history(), std::ios::binary);
  file << history::encode(history::Header{worker.torch_version(), plan});

  std::ofstream spent(folder.spent_faults());
  std::optional<history::Launch> launch;
  for (;; launch = history::Launch{}) {
    const LaunchEnd end = run_launch(worker, scenario, folder, extras.tapes && !launch, launch, file);
    if (end.gave_no_verdict) return;
    if (end.restarts.empty()) break;
    for (const std::int64_t index : end.restarts) spent << index << '\n';
    flush_or_throw(spent, folder.spent_faults());
  }
  if (!launch || !extras.reference) return;

  // In a folder of its own, so that it finds no checkpoint and leaves the restarted run's alone.
  const history::RunFolder unbroken{folder.path / "r"};
  std::filesystem::create_directory(unbroken.path);
  std::filesystem::copy_file(folder.scenario(), unbroken.scenario());
  std::ofstream all_restarts(unbroken.spent_faults());
  for (std::size_t index = 0; index < scenario.faults.size(); ++index) {
    if (relaunches(scenario.faults[index].kind)) all_restarts << index << '\n';
  }
  flush_or_throw(all_restarts, unbroken.spent_faults());
  run_launch(worker, scenario, unbroken, /*record_tapes=*/false, history::Launch{.reference = true}, file);
}

}  // namespace misstep::engine

#include "harness/engine/supervisor.h"

#include <fmt/format.h>
#include <poll.h>
#include <sys/socket.h>
#include <sys/wait.h>

#include <algorithm>
#include <chrono>
#include <cmath>
#include <cstring>
#include <fstream>
#include <set>
#include <vector>

#include "harness/engine/interrupt.h"
#include "harness/engine/rank_record.h"
#include "harness/history/codec.h"
#include "harness/scenario/scenario_json.h"
#include "harness/support/text.h"

namespace misstep::engine {
namespace {

using Clock = std::chrono::steady_clock;
using history::End;
using history::Ending;

struct Rank {
  RankRecord record;
  Descriptor listener;
  Descriptor connection;
  LineReader reader;
  std::optional<int> wait_status;
};

std::string last_line_of(const std::filesystem::path& path) {
  std::ifstream file(path);
  std::string last;
  for (std::string line; std::getline(file, line);) {
    if (!trim(line).empty()) last = trim(line).substr(0, 300);
  }
  return last;
}

void flush_or_throw(std::ostream& file, const std::filesystem::path& path) {
  if (!file.flush()) throw std::system_error(errno, std::generic_category(), path.string());
}

class Supervisor {
 public:
  Supervisor(Worker& worker, const Scenario& scenario, const history::RunFolder& folder)
      : worker_(worker), scenario_(scenario), folder_(folder) {
    ranks_.reserve(scenario.trainer.ranks);
    for (int rank = 0; rank < scenario.trainer.ranks; ++rank) {
      ranks_.push_back({RankRecord(rank, folder.events(rank)), listen_at(folder.socket(rank))});
    }
  }

  /// Appends the ranks' events to `file`, each after `launch`.
  void run(bool record_tapes, const std::optional<history::Launch>& launch, std::ostream& file) {
    worker_.start_ranks(folder_, scenario_.trainer.ranks, record_tapes);

    const auto deadline = Clock::now() + std::chrono::duration<double>(scenario_.timeout);
    bool settled = false;
    while (!settled && Clock::now() < deadline) {
      wait(static_cast<int>(std::ceil(std::chrono::duration<double, std::milli>(deadline - Clock::now()).count())));
      settled = advance();
    }
    for (Rank& rank : ranks_) {
      if (rank.record.awaits_kill()) continue;
      rank.record.end({Ending::timeout, fmt::format("it was still running after {:g} s", scenario_.timeout)});
    }
    stop_ranks();

    for (int rank = 0; rank < std::ssize(ranks_); ++rank) {
      if (launch) file << history::encode(rank, *launch);
      ranks_[rank].record.copy_to(file);
      std::filesystem::remove(folder_.socket(rank));
    }
    flush_or_throw(file, folder_.history());
    std::filesystem::remove(folder_.board());
    std::filesystem::remove(folder_.store());
  }

  [[nodiscard]] bool gave_no_verdict() const {
    return std::ranges::any_of(ranks_, [](const Rank& rank) { return rank.record.gave_no_verdict(); });
  }

  /// The places in the plan of the restarts that ended the launch.
  [[nodiscard]] std::set<std::int64_t> restarts() const {
    std::set<std::int64_t> fired;
    for (const Rank& rank : ranks_) {
      if (const auto index = rank.record.restart()) fired.insert(*index);
    }
    return fired;
  }

 private:
  /// Passes the collectives that every rank has announced alike. True once no rank can get any further.
  bool advance() {
    for (;;) {
      std::vector<history::Stance> stances;
      for (const Rank& rank : ranks_) {
        const auto stance = rank.record.stance();
        if (!stance && !rank.record.awaits_kill()) return false;
        stances.push_back(stance.value_or(End{}));
      }
      if (!history::all_match(stances)) return true;
      for (Rank& rank : ranks_) rank.record.pass_collective();
    }
  }

  void stop_ranks() {
    for (int rank = 0; rank < std::ssize(ranks_); ++rank) worker_.kill_rank(rank);
    while (std::ranges::any_of(ranks_, [](const Rank& rank) { return !rank.wait_status || rank.connection; }))
      wait(1000);
  }

  void wait(int milliseconds) {
    std::vector<pollfd> waits{{interrupt_descriptor(), POLLIN, 0}, {worker_.descriptor(), POLLIN, 0}};
    for (const Rank& rank : ranks_)
      waits.push_back({(rank.listener ? rank.listener : rank.connection).number(), POLLIN, 0});
    poll(waits.data(), waits.size(), std::max(milliseconds, 0));
    if (interrupted()) throw Interrupted{};

    for (std::size_t i = 0; i < ranks_.size(); ++i) {
      Rank& rank = ranks_[i];
      if (waits[i + 2].revents != 0) receive(rank);
    }
    if (waits[1].revents != 0) worker_.read_exits([&](int rank, int status) { ranks_.at(rank).wait_status = status; });
    for (int rank = 0; rank < std::ssize(ranks_); ++rank) notice_death(rank);
  }

  static void receive(Rank& rank) {
    if (rank.listener) {
      rank.connection =
          Descriptor(accept4(rank.listener.number(), nullptr, nullptr, SOCK_CLOEXEC), "cannot reach a rank");
      rank.listener = {};
    } else if (!rank.reader.read(rank.connection, [&](std::string_view line) { rank.record.take(line); })) {
      rank.connection = {};
    }
  }

  /// Gives an end to a rank that is dead, once all that it sent has been read.
  void notice_death(int number) {
    Rank& rank = ranks_[number];
    if (!rank.wait_status) return;
    pollfd pending{rank.listener.number(), POLLIN, 0};
    if (poll(&pending, 1, 0) > 0) receive(rank);
    if (rank.connection) return;

    const int status = *rank.wait_status;
    std::string reason = WIFSIGNALED(status) ? fmt::format("rank {} was killed by signal {}", number, WTERMSIG(status))
                                             : fmt::format("rank {} exited with code {}", number, WEXITSTATUS(status));
    if (!rank.record.stance() && !rank.record.awaits_kill()) {
      if (const std::string said = last_line_of(folder_.output(number)); !said.empty()) reason += ": " + said;
    }
    rank.record.end({rank.listener ? Ending::error : Ending::crashed, reason});
  }

  Worker& worker_;
  const Scenario& scenario_;
  const history::RunFolder& folder_;
  std::vector<Rank> ranks_;
};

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
    Supervisor supervisor(worker, scenario, folder);
    supervisor.run(extras.tapes && !launch, launch, file);
    if (supervisor.gave_no_verdict()) return;
    if (supervisor.restarts().empty()) break;
    for (const std::int64_t index : supervisor.restarts()) spent << index << '\n';
    flush_or_throw(spent, folder.spent_faults());
  }
  if (!launch || !extras.reference) return;

  // In a folder of its own, so that it finds no checkpoint and leaves the restarted run's alone.
  const history::RunFolder unbroken{folder.path / "r"};
  std::filesystem::create_directory(unbroken.path);
  std::filesystem::copy_file(folder.scenario(), unbroken.scenario());
  std::ofstream all_restarts(unbroken.spent_faults());
  for (std::size_t index = 0; index < scenario.faults.size(); ++index) {
    if (scenario.faults[index].kind == FaultKind::restart) all_restarts << index << '\n';
  }
  flush_or_throw(all_restarts, unbroken.spent_faults());
  Supervisor(worker, scenario, unbroken).run(/*record_tapes=*/false, history::Launch{.reference = true}, file);
}

}  // namespace misstep::engine

#pragma once

#include <sys/types.h>

#include <cstdint>
#include <deque>
#include <list>
#include <optional>
#include <ostream>
#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "harness/engine/rank_record.h"
#include "harness/history/matching.h"
#include "harness/history/run_folder.h"
#include "harness/support/descriptor.h"
#include "harness/support/stopwatch.h"

namespace misstep::engine {

/// How far a rank is in touch with the supervisor.
enum class Contact { none_yet, open, lost };

/// The processes that run a subject's ranks: all that the supervisor needs to know of a kind of subject.
class RankProcesses {
 public:
  RankProcesses() = default;
  virtual ~RankProcesses() = default;
  RankProcesses(const RankProcesses&) = delete;
  RankProcesses& operator=(const RankProcesses&) = delete;

  /// To poll for news of exits.
  [[nodiscard]] virtual std::vector<int> descriptors() const = 0;
  /// Called when the descriptor at this index is readable.
  virtual void read(std::size_t index) = 0;
  [[nodiscard]] virtual bool all_exited() const = 0;
  /// The end of a rank that has given none, if it never will. All that it has sent so far is in `record`.
  [[nodiscard]] virtual std::optional<history::End> end_of(int rank, Contact contact,
                                                           const RankRecord& record) const = 0;
};

/// Where ranks connect. Without `rank` any number may, and the first line of each says which rank of how many it is.
struct RankSocket {
  Descriptor listener;
  std::optional<int> rank;
};

struct Supervision {
  int ranks = 1;  ///< At least so many: a program may start its own.
  double timeout_seconds = 0;
  /// The timeout counts from the last event of any rank, and not from the start.
  bool events_renew_timeout = false;
  /// A rank that fires rank_kill or restart waits to be killed, and does not kill itself.
  bool ranks_await_kill = false;
  /// Throws if the machine is running out of something. It is called several times a second.
  void (*require_room)() = nullptr;
};

/// Follows one launch of any subject: takes in its ranks' events, matches their collectives, and gives each rank an
/// end. Throws Interrupted, and std::runtime_error if the harness fails.
class Supervisor {
 public:
  Supervisor(RankProcesses& processes, std::vector<RankSocket> sockets, history::RunFolder folder, Supervision rules);

  /// Returns when no rank can get any further, or time has run out.
  void run();
  /// After `run`: waits for the processes to exit by themselves, or for time to run out.
  void await_exits();
  /// After `run`, once the processes have been killed: waits however long their deaths take.
  void await_deaths();
  /// Writes the events of one rank after another, each rank's after `launch`.
  void write_events(std::ostream& file, const std::optional<history::Launch>& launch = std::nullopt);

  [[nodiscard]] int ranks() const { return static_cast<int>(ranks_.size()); }
  /// As the ranks gave it in their first lines.
  [[nodiscard]] const std::string& torch_version() const { return torch_version_; }
  /// Every rank came to the end of its own training.
  [[nodiscard]] bool all_completed() const;
  /// A rank ran out of time, or the harness failed in it.
  [[nodiscard]] bool gave_no_verdict() const;
  /// The places in the plan of the restarts that ended the launch.
  [[nodiscard]] std::set<std::int64_t> restarts() const;

 private:
  struct Rank {
    RankRecord record;
    Contact contact = Contact::none_yet;
  };
  struct Connection {
    Descriptor socket;
    pid_t peer = 0;
    LineReader reader;
    std::optional<int> rank;
  };

  bool pass_matched_collectives();
  void step(std::optional<double> most_seconds);
  bool take_news(int milliseconds);
  void accept(RankSocket& socket);
  void receive(Connection& connection);
  void greet(Connection& connection, std::string_view line);
  void bind(Connection& connection, int rank);
  void notice_orphaned_sockets();
  void grow_to(int ranks);
  [[nodiscard]] double seconds_left() const { return rules_.timeout_seconds - watch_.seconds(); }
  [[nodiscard]] bool awaits_kill(const Rank& rank) const {
    return rules_.ranks_await_kill && rank.record.awaits_kill();
  }

  RankProcesses& processes_;
  std::vector<RankSocket> sockets_;
  history::RunFolder folder_;
  Supervision rules_;
  std::deque<Rank> ranks_;
  history::Matcher matcher_;
  std::list<Connection> connections_;
  std::string torch_version_;
  Stopwatch watch_;
  Stopwatch since_look_;
  bool caught_up_ = false;  ///< The last look found nothing to read.
  bool has_run_ = false;
};

}  // namespace misstep::engine

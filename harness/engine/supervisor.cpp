#include "harness/engine/supervisor.h"

#include <fmt/format.h>
#include <poll.h>
#include <sys/socket.h>

#include <algorithm>
#include <cerrno>
#include <chrono>
#include <csignal>
#include <utility>

#include "harness/engine/interrupt.h"
#include "harness/history/codec.h"
#include "harness/scenario/document.h"
#include "harness/scenario/most_ranks.h"
#include "harness/support/assert.h"

namespace misstep::engine {
namespace {

/// A program fills a few hundred MiB of memory or of a disk in that time.
constexpr double kSecondsBetweenLooks = 0.1;

int poll_milliseconds(std::optional<double> seconds) {
  if (!seconds) return -1;
  const std::chrono::duration<double> left(std::max(*seconds, 0.0));
  return static_cast<int>(std::chrono::ceil<std::chrono::milliseconds>(left).count());
}

int count_in(const Node& hello, const char* key) {
  const Node* node = hello.find(key);
  if (node == nullptr || !node->is<std::uint64_t>() || std::get<std::uint64_t>(node->value) > kMostRanksInRun) {
    throw std::runtime_error(fmt::format("misstep runs at most {} ranks", kMostRanksInRun));
  }
  return static_cast<int>(std::get<std::uint64_t>(node->value));
}

/// 0 if it is not known.
pid_t peer_of(const Descriptor& socket) {
  ucred peer{};
  socklen_t size = sizeof peer;
  return getsockopt(socket.number(), SOL_SOCKET, SO_PEERCRED, &peer, &size) == 0 ? peer.pid : 0;
}

}  // namespace

Supervisor::Supervisor(RankProcesses& processes, std::vector<RankSocket> sockets, history::RunFolder folder,
                       Supervision rules)
    : processes_(processes), sockets_(std::move(sockets)), folder_(std::move(folder)), rules_(rules) {
  MISSTEP_ASSERT(rules.ranks > 0 && rules.timeout_seconds > 0);
  grow_to(rules.ranks);
}

void Supervisor::run() {
  MISSTEP_ASSERT(!has_run_);
  has_run_ = true;
  do {
    step(seconds_left());
  } while (pass_matched_collectives() && seconds_left() > 0);

  // A rank that has an end keeps it, and one that waits in a collective is written as blocked.
  const std::string reason = rules_.events_renew_timeout
                                 ? fmt::format("no rank made any progress for {:g} s", rules_.timeout_seconds)
                                 : fmt::format("it was still running after {:g} s", rules_.timeout_seconds);
  for (Rank& rank : ranks_) {
    if (!awaits_kill(rank)) rank.record.end({history::Ending::timeout, reason});
  }
}

void Supervisor::await_exits() {
  MISSTEP_ASSERT(has_run_);
  while (!processes_.all_exited() && seconds_left() > 0) step(seconds_left());
}

void Supervisor::await_deaths() {
  MISSTEP_ASSERT(has_run_);
  while (!processes_.all_exited() || !caught_up_) step(std::nullopt);
}

void Supervisor::write_events(std::ostream& file, const std::optional<history::Launch>& launch) {
  for (int rank = 0; rank < ranks(); ++rank) {
    MISSTEP_ASSERT(ranks_[rank].record.has_ended());
    if (launch) file << history::encode(rank, *launch);
    ranks_[rank].record.copy_to(file);
  }
}

bool Supervisor::all_completed() const {
  return std::ranges::all_of(ranks_, [](const Rank& rank) { return rank.record.has_completed(); });
}

bool Supervisor::gave_no_verdict() const {
  return std::ranges::any_of(ranks_, [](const Rank& rank) { return rank.record.gave_no_verdict(); });
}

std::set<std::int64_t> Supervisor::restarts() const {
  std::set<std::int64_t> fired;
  for (const Rank& rank : ranks_) {
    for (const std::int64_t index : rank.record.restarts()) fired.insert(index);
  }
  return fired;
}

/// Passes the collectives that all their ranks have announced alike. False once no rank can get any further.
bool Supervisor::pass_matched_collectives() {
  std::vector<std::optional<history::Stance>> positions;
  positions.reserve(ranks_.size());
  for (const Rank& rank : ranks_) positions.push_back(rank.record.position());
  for (std::vector<int> passing; !(passing = matcher_.advance(positions)).empty();) {
    for (const int rank : passing) {
      ranks_[rank].record.pass_collective();
      positions[rank] = ranks_[rank].record.position();
    }
  }
  return std::ranges::any_of(ranks_, [&](const Rank& rank) { return !rank.record.position() && !awaits_kill(rank); });
}

/// A death counts only when there is nothing left to read, so a rank's last words always come first.
void Supervisor::step(std::optional<double> most_seconds) {
  if (rules_.require_room != nullptr) {
    most_seconds = std::min(most_seconds.value_or(kSecondsBetweenLooks), kSecondsBetweenLooks);
    if (since_look_.seconds() >= kSecondsBetweenLooks) {
      rules_.require_room();
      since_look_ = {};
    }
  }
  caught_up_ = !take_news(caught_up_ ? poll_milliseconds(most_seconds) : 0);
  for (int number = 0; caught_up_ && number < ranks(); ++number) {
    Rank& rank = ranks_[number];
    if (rank.record.has_ended()) continue;
    if (auto end = processes_.end_of(number, rank.contact, rank.record)) rank.record.end(*std::move(end));
  }
}

/// False if there was none in that time.
bool Supervisor::take_news(int milliseconds) {
  const std::vector<int> exits = processes_.descriptors();
  std::vector<pollfd> waits{{interrupt_descriptor(), POLLIN, 0}};
  for (const Connection& connection : connections_) waits.push_back({connection.socket.number(), POLLIN, 0});
  for (const RankSocket& socket : sockets_) waits.push_back({socket.listener.number(), POLLIN, 0});
  for (const int descriptor : exits) waits.push_back({descriptor, POLLIN, 0});
  // A poll that a signal cut short has not shown that there is nothing to read.
  const bool has_news = poll(waits.data(), waits.size(), milliseconds) != 0;
  if (interrupted()) throw Interrupted{};

  auto wait = waits.begin() + 1;
  for (Connection& connection : connections_) {
    if (wait++->revents != 0) receive(connection);
  }
  std::erase_if(connections_, [](const Connection& connection) { return !connection.socket; });
  for (RankSocket& socket : sockets_) {
    if (wait++->revents != 0) accept(socket);
  }
  for (std::size_t index = 0; index < exits.size(); ++index) {
    if (wait++->revents == 0) continue;
    processes_.read(index);
    notice_orphaned_sockets();
  }
  MISSTEP_ASSERT(wait == waits.end());
  return has_news;
}

void Supervisor::accept(RankSocket& socket) {
  Connection& connection = connections_.emplace_back();
  connection.socket =
      Descriptor(accept4(socket.listener.number(), nullptr, nullptr, SOCK_CLOEXEC), "cannot reach a rank");
  connection.peer = peer_of(connection.socket);
  if (!socket.rank) return;
  socket.listener = {};
  bind(connection, *socket.rank);
}

void Supervisor::receive(Connection& connection) {
  const bool open = connection.reader.read(connection.socket, [&](std::string_view line) {
    if (rules_.events_renew_timeout) watch_ = {};
    connection.rank ? ranks_[*connection.rank].record.take(line) : greet(connection, line);
  });
  if (open) return;
  connection.socket = {};
  if (connection.rank) ranks_[*connection.rank].contact = Contact::lost;
}

void Supervisor::greet(Connection& connection, std::string_view line) {
  const Node hello = parse_document(line, "a rank's first line", /*has_lines=*/false);
  const int rank = count_in(hello, "rank");
  grow_to(std::max(count_in(hello, "ranks"), rank + 1));
  if (ranks_[rank].contact != Contact::none_yet) {
    throw std::runtime_error(
        fmt::format("two processes train as rank {}: a script that starts its own ranks needs no --ranks", rank));
  }
  bind(connection, rank);
  if (const Node* torch = hello.find("torch"); torch != nullptr && torch->is<std::string>())
    torch_version_ = std::get<std::string>(torch->value);
}

void Supervisor::bind(Connection& connection, int rank) {
  MISSTEP_ASSERT(!connection.rank && rank >= 0 && rank < ranks());
  MISSTEP_ASSERT(ranks_[rank].contact == Contact::none_yet);
  connection.rank = rank;
  ranks_[rank].contact = Contact::open;
}

/// A child of a dead rank may hold its socket open. Shutting it lets what was sent be read, and then its end.
void Supervisor::notice_orphaned_sockets() {
  for (const Connection& connection : connections_) {
    if (connection.peer > 0 && kill(connection.peer, 0) != 0 && errno == ESRCH)
      shutdown(connection.socket.number(), SHUT_RD);
  }
}

void Supervisor::grow_to(int ranks) {
  for (int rank = this->ranks(); rank < ranks; ++rank) ranks_.push_back({RankRecord(rank, folder_.events(rank))});
}

}  // namespace misstep::engine

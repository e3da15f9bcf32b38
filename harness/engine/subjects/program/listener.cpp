#include "harness/engine/subjects/program/listener.h"

#include <fmt/format.h>
#include <poll.h>
#include <sys/socket.h>

#include <algorithm>
#include <fstream>
#include <utility>

#include "harness/engine/interrupt.h"
#include "harness/history/codec.h"
#include "harness/scenario/document.h"
#include "harness/scenario/most_ranks.h"
#include "harness/support/stopwatch.h"

namespace misstep::engine::program {
namespace {

constexpr double kExitSeconds = 10;

bool has_exited(const std::unique_ptr<Process>& process) { return process->wait_status().has_value(); }

}  // namespace

Listener::Listener(const std::filesystem::path& folder)
    : folder_(folder), socket_(listen_at(folder / "events.socket")) {}

void Listener::listen(std::span<const std::unique_ptr<Process>> processes, double timeout_seconds, bool await_exit) {
  grow_to(static_cast<int>(processes.size()));
  const Stopwatch watch;
  while (!is_settled() && watch.seconds() < timeout_seconds) {
    wait(processes, 100);
    // All that a dead process sent is read before its death counts.
    if (std::ranges::any_of(processes, has_exited) && !wait(processes, 0)) notice_deaths(processes);
  }
  for (const auto& record : records_) {
    record->end({history::Ending::timeout, fmt::format("it was still running after {:g} s", timeout_seconds)});
  }
  const auto has_completed = [](const std::unique_ptr<RankRecord>& record) {
    const history::Stance stance = *record->stance();
    const auto* end = std::get_if<history::End>(&stance);
    return end != nullptr && end->ending == history::Ending::completed && !end->cut;
  };
  if (!await_exit || !std::ranges::all_of(records_, has_completed)) return;
  for (const Stopwatch grace; !std::ranges::all_of(processes, has_exited) && grace.seconds() < kExitSeconds;)
    wait(processes, 100);
}

bool Listener::wait(std::span<const std::unique_ptr<Process>> processes, int milliseconds) {
  std::vector<pollfd> waits{{interrupt_descriptor(), POLLIN, 0}, {socket_.number(), POLLIN, 0}};
  for (const auto& process : processes) waits.push_back({process->descriptor(), POLLIN, 0});
  for (const Connection& connection : connections_) waits.push_back({connection.socket.number(), POLLIN, 0});
  const bool happened = poll(waits.data(), waits.size(), milliseconds) > 0;
  if (interrupted()) throw Interrupted{};

  auto ready = waits.begin() + 2;
  for (const auto& process : processes) {
    if (ready++->revents != 0) process->read();
  }
  for (Connection& connection : connections_) {
    if (ready++->revents == 0 ||
        connection.reader.read(connection.socket, [&](std::string_view line) { take(connection, line); }))
      continue;
    connection.socket = {};
    if (connection.rank)
      records_[*connection.rank]->end({history::Ending::crashed, fmt::format("rank {} died", *connection.rank)});
  }
  if (waits[1].revents != 0) {
    connections_.push_back(
        {Descriptor(accept4(socket_.number(), nullptr, nullptr, SOCK_CLOEXEC), "cannot reach a rank")});
  }
  return happened;
}

void Listener::take(Connection& connection, std::string_view line) {
  if (connection.rank) return records_[*connection.rank]->take(line);
  const Node hello = parse_document(line, "a rank's first line", /*has_lines=*/false);
  const auto number = [&](const char* key) {
    const Node* node = hello.find(key);
    if (node == nullptr || !node->is<std::uint64_t>() || std::get<std::uint64_t>(node->value) > kMostRanksInRun) {
      throw std::runtime_error(fmt::format("misstep runs at most {} ranks", kMostRanksInRun));
    }
    return static_cast<int>(std::get<std::uint64_t>(node->value));
  };
  const int rank = number("rank");
  grow_to(std::max(number("ranks"), rank + 1));
  if (has_spoken_[rank]) {
    throw std::runtime_error(
        fmt::format("two processes train as rank {}: a script that starts its own ranks needs no --ranks", rank));
  }
  has_spoken_[rank] = true;
  connection.rank = rank;
  if (const Node* torch = hello.find("torch"); torch != nullptr && torch->is<std::string>())
    torch_version_ = std::get<std::string>(torch->value);
}

void Listener::grow_to(int ranks) {
  for (int rank = this->ranks(); rank < ranks; ++rank) {
    records_.push_back(std::make_unique<RankRecord>(rank, folder_ / fmt::format("rank{}.events", rank)));
    has_spoken_.push_back(false);
  }
}

/// Gives an end to the ranks that can no longer come, and to those whose process is gone while a child holds its
/// socket.
void Listener::notice_deaths(std::span<const std::unique_ptr<Process>> processes) {
  for (int rank = 0; rank < ranks(); ++rank) {
    const auto& status = processes[std::cmp_less(rank, processes.size()) ? rank : 0]->wait_status();
    if (!status || (*status == 0 && has_spoken_[rank])) continue;
    records_[rank]->end(
        {*status == 0 ? history::Ending::completed : history::Ending::crashed, "it " + describe_exit(*status)});
  }
}

bool Listener::is_settled() {
  for (;;) {
    std::vector<history::Stance> stances;
    for (const auto& record : records_) {
      if (!record->stance()) return false;
      stances.push_back(*record->stance());
    }
    if (!history::all_match(stances)) return true;
    for (const auto& record : records_) record->pass_collective();
  }
}

void Listener::write_history(const std::filesystem::path& path, const std::string& scenario) {
  std::ofstream file(path, std::ios::binary);
  file << history::encode(history::Header{torch_version_, scenario});
  for (const auto& record : records_) record->copy_to(file);
  if (!file.flush()) throw std::system_error(errno, std::generic_category(), path.string());
}

}  // namespace misstep::engine::program

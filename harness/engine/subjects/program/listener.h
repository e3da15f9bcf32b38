#pragma once

#include <filesystem>
#include <list>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "harness/engine/process.h"
#include "harness/engine/rank_record.h"

namespace misstep::engine::program {

/// Takes in the events of a program's ranks. A program may start its own, so they are known only once they speak.
class Listener {
 public:
  explicit Listener(const std::filesystem::path& folder);

  /// Returns when no rank can get any further, or time has run out. With `await_exit`, it gives processes that have
  /// trained to their end a moment to exit.
  void listen(std::span<const std::unique_ptr<Process>> processes, double timeout_seconds, bool await_exit);
  void write_history(const std::filesystem::path& path, const std::string& scenario);

  [[nodiscard]] int ranks() const { return static_cast<int>(records_.size()); }
  [[nodiscard]] const std::string& torch_version() const { return torch_version_; }

 private:
  struct Connection {
    Descriptor socket;
    LineReader reader;
    std::optional<int> rank;
  };

  /// False if nothing happened in that time.
  bool wait(std::span<const std::unique_ptr<Process>> processes, int milliseconds);
  void take(Connection& connection, std::string_view line);
  void grow_to(int ranks);
  void notice_deaths(std::span<const std::unique_ptr<Process>> processes);
  bool is_settled();

  std::filesystem::path folder_;
  Descriptor socket_;
  std::list<Connection> connections_;
  std::vector<std::unique_ptr<RankRecord>> records_;
  std::vector<bool> has_spoken_;
  std::string torch_version_;
};

}  // namespace misstep::engine::program

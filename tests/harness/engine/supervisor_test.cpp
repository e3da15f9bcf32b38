// The supervisor of a program, whose ranks and launcher are played by the test.

#include "harness/engine/supervisor.h"

#include <fmt/format.h>
#include <gtest/gtest.h>
#include <sys/socket.h>
#include <sys/wait.h>

#include <chrono>
#include <sstream>
#include <thread>

#include "harness/engine/subjects/program/processes.h"
#include "harness/history/codec.h"
#include "harness/support/temporary_folder.h"

namespace misstep::engine {
namespace {

using history::End;
using history::Ending;

class SupervisedProgram : public ::testing::Test {
 protected:
  SupervisedProgram() {
    sockets_.push_back({listen_at(folder_.path() / "events.socket")});
    const Descriptor server = listen_at(folder_.path() / "server.socket");
    launchers_.push_back(std::make_unique<Process>(connect_to(folder_.path() / "server.socket")));
    launcher_ = Descriptor(accept(server.number(), nullptr, nullptr), "accept");
  }

  [[nodiscard]] Descriptor connect_rank(int rank, int ranks) const {
    Descriptor socket = connect_to(folder_.path() / "events.socket");
    EXPECT_TRUE(socket.send(fmt::format(R"({{"rank":{},"type":"hello","ranks":{}}})", rank, ranks) + '\n'));
    return socket;
  }

  void exit_launcher(int code) const { EXPECT_TRUE(launcher_.send(fmt::format("exit {}\n", W_EXITCODE(code, 0)))); }

  /// Each rank's end.
  std::vector<End> supervise(Supervision rules) {
    program::Processes processes(std::move(launchers_));
    Supervisor supervisor(processes, std::move(sockets_), {folder_.path()}, rules);
    supervisor.run();
    launcher_ = {};
    std::stringstream events;
    supervisor.write_events(events);
    std::vector<End> ends;
    for (std::string line; std::getline(events, line);) {
      if (history::may_be(line, "end")) ends.push_back(std::get<End>(history::decode(line).value()));
    }
    return ends;
  }

  /// Works for twice kTimeoutSeconds, and never pauses for more than a small part of it.
  static std::jthread work_slowly(Descriptor socket) {
    return std::jthread([socket = std::move(socket)] {
      for (const Stopwatch watch; watch.seconds() < 2 * kTimeoutSeconds;) {
        if (!socket.send(history::encode(0, history::Collective{}))) return;
        std::this_thread::sleep_for(std::chrono::milliseconds(10));
      }
      std::ignore = socket.send(history::encode(0, End{Ending::completed}));
    });
  }

  static constexpr double kTimeoutSeconds = 1;
  static constexpr Supervision kUnhurried{.timeout_seconds = 60};

 private:
  TemporaryFolder folder_;
  std::vector<RankSocket> sockets_;
  std::vector<std::unique_ptr<Process>> launchers_;
  Descriptor launcher_;
};

TEST_F(SupervisedProgram, ProgressRenewsTheDefaultTimeout) {
  const std::jthread rank = work_slowly(connect_rank(0, 1));
  EXPECT_EQ(supervise({.timeout_seconds = kTimeoutSeconds, .events_renew_timeout = true}).at(0).ending,
            Ending::completed);
}

TEST_F(SupervisedProgram, AWrittenTimeoutLimitsTheWholeRun) {
  const std::jthread rank = work_slowly(connect_rank(0, 1));
  EXPECT_EQ(supervise({.timeout_seconds = kTimeoutSeconds / 4}).at(0).ending, Ending::timeout);
}

TEST_F(SupervisedProgram, ASilentRankRunsOutOfTime) {
  const Descriptor rank = connect_rank(0, 1);
  const End end = supervise({.timeout_seconds = 0.1, .events_renew_timeout = true}).at(0);
  EXPECT_EQ(end.ending, Ending::timeout);
  EXPECT_EQ(end.reason, "no rank made any progress for 0.1 s");
}

TEST_F(SupervisedProgram, ALaunchersExitEndsOnlyTheRanksThatNeverSpoke) {
  const Descriptor speaks = connect_rank(0, 3);
  std::ignore = connect_rank(1, 3);
  exit_launcher(7);
  const std::jthread later([&] {
    std::this_thread::sleep_for(std::chrono::milliseconds(200));
    std::ignore = speaks.send(history::encode(0, End{Ending::stopped, "its own words"}));
  });
  const std::vector<End> ends = supervise(kUnhurried);
  ASSERT_EQ(ends.size(), 3);
  EXPECT_EQ(ends[0].reason, "its own words");
  EXPECT_EQ(ends[1].reason, "rank 1 died");
  EXPECT_EQ(ends[2].reason, "it exited with code 7");
}

TEST_F(SupervisedProgram, RanksThatWaitToBeKilledNeedNoExit) {
  const Descriptor stops = connect_rank(0, 2);
  const Descriptor waits = connect_rank(1, 2);
  ASSERT_TRUE(stops.send(history::encode(0, End{Ending::stopped})));
  ASSERT_TRUE(waits.send(history::encode(1, history::Collective{})));
  const Stopwatch watch;
  const std::vector<End> ends = supervise(kUnhurried);
  EXPECT_LT(watch.seconds(), kUnhurried.timeout_seconds);
  EXPECT_EQ(ends.at(0).ending, Ending::stopped);
  EXPECT_EQ(ends.at(1).ending, Ending::blocked);
}

}  // namespace
}  // namespace misstep::engine

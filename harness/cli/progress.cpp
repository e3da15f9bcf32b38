#include "harness/cli/progress.h"

#include <fmt/format.h>

#include <algorithm>
#include <chrono>
#include <cmath>
#include <iostream>
#include <utility>

#include "harness/cli/output.h"

namespace misstep::cli {
namespace {

constexpr std::chrono::milliseconds kTerminalPause{500};
/// A log gets its first line once the work has proved slow, and then ever fewer.
constexpr std::chrono::seconds kFirstLogPause{10};
constexpr std::chrono::seconds kLongestLogPause{60};
constexpr const char* kClearLine = "\r\x1b[K";

std::string duration_text(double seconds) {
  constexpr double kMinute = 60;
  return seconds < 2 * kMinute ? fmt::format("{:.0f} s", seconds) : fmt::format("{:.0f} min", seconds / kMinute);
}

}  // namespace

Progress::Progress(std::string what, std::size_t count, double seconds_each, int jobs)
    : what_(std::move(what)),
      count_(count),
      guess_seconds_(seconds_each),
      jobs_(jobs),
      on_terminal_(on_terminal()),
      thread_([this](const std::stop_token& stop) { keep_showing(stop); }) {}

Progress::~Progress() {
  thread_.request_stop();
  thread_.join();
  if (on_terminal_) std::cout << kClearLine << std::flush;
}

void Progress::part_done(double seconds) {
  const std::lock_guard lock(mutex_);
  ++done_;
  spent_seconds_ += seconds;
}

std::string Progress::text() const {
  if (count_ == 0) return fmt::format("{}, {} so far", what_, duration_text(watch_.seconds()));
  // The guess counts as one part, since the first to be done may be a short one.
  const double each = (guess_seconds_ + spent_seconds_) / static_cast<double>(done_ + 1);
  const double left = std::ceil(static_cast<double>(count_ - done_) / jobs_) * each;
  return fmt::format("running: {} of {} {} done, about {} left", done_, count_, what_,
                     duration_text(std::max(left, 1.0)));
}

void Progress::keep_showing(const std::stop_token& stop) {
  std::unique_lock lock(mutex_);
  for (std::chrono::seconds pause = kFirstLogPause;; pause = std::min(2 * pause, kLongestLogPause)) {
    if (on_terminal_) std::cout << kClearLine << text() << std::flush;
    changed_.wait_for(lock, stop, on_terminal_ ? kTerminalPause : pause, [] { return false; });
    if (stop.stop_requested()) return;
    if (!on_terminal_) std::cerr << text() + '\n';
  }
}

}  // namespace misstep::cli

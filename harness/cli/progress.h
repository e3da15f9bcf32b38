#pragma once

#include <condition_variable>
#include <cstddef>
#include <mutex>
#include <string>
#include <thread>

#include "harness/support/stopwatch.h"

namespace misstep::cli {

/// Says how far a long piece of work is, for as long as it lives: on one line of a terminal, and otherwise in a line of
/// standard error now and then.
class Progress {
 public:
  /// With `count` parts, each of which is guessed to take `seconds_each` until one is done, and `jobs` at a time.
  explicit Progress(std::string what, std::size_t count = 0, double seconds_each = 0, int jobs = 1);
  ~Progress();
  Progress(const Progress&) = delete;
  Progress& operator=(const Progress&) = delete;

  /// From any thread.
  void part_done(double seconds);

 private:
  [[nodiscard]] std::string text() const;
  void keep_showing(const std::stop_token& stop);

  std::string what_;
  std::size_t count_;
  double guess_seconds_;
  int jobs_;
  bool on_terminal_;
  Stopwatch watch_;
  std::mutex mutex_;
  std::condition_variable_any changed_;
  std::size_t done_ = 0;
  double spent_seconds_ = 0;  ///< On the parts that are done.
  std::jthread thread_;
};

}  // namespace misstep::cli

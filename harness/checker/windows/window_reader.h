#pragma once

#include <cstdint>
#include <deque>
#include <memory>
#include <optional>
#include <vector>

#include "harness/checker/run_end.h"
#include "harness/checker/windows/rank_reader.h"

namespace misstep::checker {

/// Reads the windows that count, one at a time: those that a restart rolled back are passed over.
class WindowReader {
 public:
  WindowReader(const history::History& history, const RunEnd& end, Reading reading);
  WindowReader(const WindowReader&) = delete;
  WindowReader& operator=(const WindowReader&) = delete;
  ~WindowReader() = default;

  std::optional<Window> next();
  /// The reference lasts until the next window is read.
  [[nodiscard]] const RankReader& first_rank() const { return ranks_.front(); }

 private:
  struct Part {
    history::History history;
    RunEnd end;
    std::int64_t rolled_back_from = INT64_MAX;
  };

  void open(std::size_t part);

  Reading reading_;
  std::vector<Part> parts_;
  std::size_t part_ = 0;
  std::optional<Ledger> ledger_;
  std::deque<RankReader> ranks_;
  std::int64_t index_ = 0;
  bool after_trouble_ = false;
};

}  // namespace misstep::checker

#pragma once

#include <deque>
#include <filesystem>
#include <fstream>
#include <map>
#include <optional>
#include <ostream>
#include <string_view>
#include <vector>

#include "harness/history/stance.h"

namespace misstep::engine {

/// One rank's events as they arrive, spooled to a file, and how far the rank has got.
class RankRecord {
 public:
  RankRecord(int rank, const std::filesystem::path& spool);

  void take(std::string_view line);
  /// Supplies the end of a rank that gave none.
  void end(history::End end);

  /// Its first collective that is not matched yet, or else its end. Nothing while it is still working toward either.
  [[nodiscard]] std::optional<history::Stance> position() const;
  void pass_collective();
  [[nodiscard]] bool has_ended() const { return end_.has_value(); }
  /// It came to the end of its own training: it waits for no peer, and the probe did not cut it short.
  [[nodiscard]] bool has_completed() const;
  /// It has fired a rank_kill or a restart, or outlasted a preemption's grace, and waits for the signal.
  [[nodiscard]] bool awaits_kill() const { return awaits_kill_; }
  /// The places in the plan of the restarts and preemptions that it has fired before any unmatched collective.
  [[nodiscard]] std::vector<std::int64_t> restarts() const;
  /// It ran out of time, or the harness failed in it.
  [[nodiscard]] bool gave_no_verdict() const;

  /// Writes the events up to its position. What a rank did past an unmatched collective depends on timing.
  void copy_to(std::ostream& history);

 private:
  struct Announcement {
    history::Collective collective;
    std::size_t end_offset;
  };

  int rank_;
  std::filesystem::path path_;
  std::fstream spool_;
  std::size_t size_ = 0;
  std::deque<Announcement> announcements_;
  std::optional<history::End> end_;
  bool awaits_kill_ = false;
  std::map<std::int64_t, std::size_t> restarts_;  ///< Each with the offset of its event.
};

}  // namespace misstep::engine

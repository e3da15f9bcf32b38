#pragma once

#include <cstdint>
#include <deque>
#include <filesystem>
#include <optional>

#include "harness/history/events.h"
#include "harness/support/descriptor.h"

namespace misstep::probe {

/// Follows a loop's checkpoints through renames and removals, by a descriptor for each.
class SavedFiles {
 public:
  /// While a file is half written.
  void writing() { whole_while_writing_ = count_good(); }
  /// `save` says what the file holds.
  void written(const std::filesystem::path& path, history::Checkpoint save);
  /// Once the loop has had its chance to rename the file and to remove older ones. Nothing if no save is waiting.
  std::optional<history::Checkpoint> tidied();

 private:
  struct File {
    Descriptor descriptor;
    bool is_good = false;
  };

  [[nodiscard]] std::int64_t count_good() const;

  std::deque<File> files_;
  std::optional<history::Checkpoint> waiting_;
  std::optional<std::int64_t> whole_while_writing_;
  std::int64_t good_before_ = 0;
};

}  // namespace misstep::probe

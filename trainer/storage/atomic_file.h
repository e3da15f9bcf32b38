#pragma once

#include <cstdio>
#include <filesystem>
#include <string_view>

namespace misstep {

/// A file that appears whole or not at all. Failures throw std::system_error, which names the path.
class AtomicFile {
 public:
  /// A link is followed. A device or a pipe cannot be replaced, and is written directly.
  explicit AtomicFile(const std::filesystem::path& path);
  /// Without a commit, leaves the path as it was.
  ~AtomicFile();
  AtomicFile(const AtomicFile&) = delete;
  AtomicFile& operator=(const AtomicFile&) = delete;

  void write(std::string_view bytes);
  /// Flushes to the disk, then renames.
  void commit();

  /// Removes what writers that were killed have left in `folder`.
  static void remove_leftovers(const std::filesystem::path& folder);

 private:
  [[noreturn]] void fail() const;

  std::filesystem::path path_;
  std::filesystem::path temporary_;
  std::FILE* file_ = nullptr;
};

}  // namespace misstep

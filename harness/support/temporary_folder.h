#pragma once

#include <cerrno>
#include <cstdlib>
#include <filesystem>
#include <string>
#include <system_error>

namespace misstep {

/// Also where a program has made its folders read-only. False if something is left.
inline bool remove_tree(const std::filesystem::path& root) {
  namespace fs = std::filesystem;
  std::error_code error;
  fs::remove_all(root, error);
  if (!error) return true;
  std::error_code ignored;
  for (fs::recursive_directory_iterator entry(root, error), end; !error && entry != end; entry.increment(error)) {
    if (fs::is_directory(entry->symlink_status(ignored))) fs::permissions(*entry, fs::perms::owner_all, ignored);
  }
  fs::remove_all(root, error);
  return !error;
}

/// A new private folder, by default under TMPDIR, removed with all that it holds.
class TemporaryFolder {
 public:
  TemporaryFolder() : TemporaryFolder(std::filesystem::temp_directory_path()) {}
  explicit TemporaryFolder(const std::filesystem::path& parent) {
    std::string name = (std::filesystem::canonical(parent) / "misstep-XXXXXX").string();
    if (mkdtemp(name.data()) == nullptr) throw std::system_error(errno, std::generic_category(), name);
    path_ = name;
  }
  ~TemporaryFolder() { remove_tree(path_); }
  TemporaryFolder(const TemporaryFolder&) = delete;
  TemporaryFolder& operator=(const TemporaryFolder&) = delete;

  [[nodiscard]] const std::filesystem::path& path() const { return path_; }

 private:
  std::filesystem::path path_;
};

}  // namespace misstep

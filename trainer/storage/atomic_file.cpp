#include "trainer/storage/atomic_file.h"

#include <fcntl.h>
#include <unistd.h>

#include <atomic>
#include <cerrno>
#include <csignal>
#include <cstdlib>
#include <string>
#include <system_error>
#include <utility>

namespace misstep {

namespace fs = std::filesystem;

AtomicFile::AtomicFile(const fs::path& path) : path_(path) {
  static std::atomic<int> files_opened = 0;
  std::error_code ignored;
  if (!fs::exists(path, ignored) || fs::is_regular_file(path, ignored)) {
    if (fs::is_symlink(path, ignored) && fs::exists(path, ignored)) path_ = fs::canonical(path);
    temporary_ = path_.parent_path() /
                 (".misstep-" + std::to_string(getpid()) + "-" + std::to_string(files_opened++) + ".partial");
  }
  file_ = std::fopen((temporary_.empty() ? path_ : temporary_).c_str(), "wbe");
  if (file_ == nullptr) fail();
}

AtomicFile::~AtomicFile() {
  if (file_ != nullptr) std::fclose(file_);
  if (!temporary_.empty()) unlink(temporary_.c_str());
}

void AtomicFile::write(std::string_view bytes) {
  if (!bytes.empty() && std::fwrite(bytes.data(), 1, bytes.size(), file_) != bytes.size()) fail();
}

void AtomicFile::commit() {
  if (std::fflush(file_) != 0 || (!temporary_.empty() && fsync(fileno(file_)) != 0)) fail();
  if (std::fclose(std::exchange(file_, nullptr)) != 0) fail();
  if (temporary_.empty()) return;
  if (std::rename(temporary_.c_str(), path_.c_str()) != 0) fail();
  temporary_.clear();
  // The rename must reach the disk before a caller removes the file that this one supersedes.
  const int folder = open(fs::absolute(path_).parent_path().c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC);
  if (folder < 0) return;
  fsync(folder);
  close(folder);
}

void AtomicFile::remove_leftovers(const fs::path& folder) {
  constexpr std::string_view kStart = ".misstep-";
  std::error_code ignored;
  for (const fs::directory_entry& entry : fs::directory_iterator(folder, ignored)) {
    const std::string name = entry.path().filename();
    if (!name.starts_with(kStart) || !name.ends_with(".partial")) continue;
    const auto writer = static_cast<pid_t>(std::strtol(name.c_str() + kStart.size(), nullptr, 10));
    if (writer > 0 && kill(writer, 0) != 0 && errno == ESRCH) fs::remove(entry, ignored);
  }
}

void AtomicFile::fail() const {
  throw std::system_error(errno, std::generic_category(), path_.string() + ": cannot be written");
}

}  // namespace misstep

#pragma once

// The file shadow runs inside signal handlers, between vfork and exec, and while an allocator starts up. So it
// allocates nothing, and asks the kernel directly. Its functions return a negative error number, as the kernel does.

#include <fcntl.h>
#include <limits.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <cerrno>
#include <cstring>
#include <string_view>

namespace misstep::shadow {

template <class... Arguments>
long sys(long number, Arguments... arguments) {
  const int before = errno;
  const long result = syscall(number, arguments...);
  const long error = errno;
  errno = before;
  return result == -1 ? -error : result;
}

/// Turns a result into the C library's convention.
inline int finish(long result) {
  if (result >= 0) return static_cast<int>(result);
  errno = static_cast<int>(-result);
  return -1;
}

inline long status_of(const char* path, struct stat& status) {
  return sys(SYS_newfstatat, AT_FDCWD, path, &status, AT_SYMLINK_NOFOLLOW);
}

inline bool present(const char* path) {
  struct stat status;
  return status_of(path, status) == 0;
}

class Descriptor {
 public:
  Descriptor(const char* path, int flags, mode_t mode = 0)
      : number_(sys(SYS_openat, AT_FDCWD, path, flags | O_CLOEXEC, mode)) {}
  Descriptor(const Descriptor&) = delete;
  ~Descriptor() {
    if (number_ >= 0) sys(SYS_close, number_);
  }

  /// Negative if the file did not open.
  long number() const { return number_; }

 private:
  long number_;
};

/// A path that has grown too long reads as the empty path, which every system call refuses.
class Path {
 public:
  Path() { text_[0] = 0; }
  template <class... Parts>
  explicit Path(const Parts&... parts) : Path() {
    (append(parts), ...);
  }
  Path(const Path&) = delete;

  const char* c_str() const { return too_long_ ? "" : text_; }
  std::string_view text() const { return {text_, size_}; }
  size_t size() const { return size_; }
  bool too_long() const { return too_long_; }

  /// `text` may be a part of this path.
  void assign(std::string_view text) {
    size_ = 0;
    too_long_ = false;
    append(text);
  }

  void append(std::string_view text) {
    too_long_ |= size_ + text.size() >= sizeof text_;
    if (too_long_) return;
    if (!text.empty()) std::memmove(text_ + size_, text.data(), text.size());
    cut(size_ + text.size());
  }

  void append(const Path& other) {
    too_long_ |= other.too_long_;
    append(other.text());
  }

  void append(unsigned long number) {
    char digits[20];
    size_t first = sizeof digits;
    do {
      digits[--first] = static_cast<char>('0' + number % 10);
    } while ((number /= 10) != 0);
    append(std::string_view(digits + first, sizeof digits - first));
  }

  void descend(std::string_view name) {
    append("/");
    append(name);
  }

  void cut(size_t size) { text_[size_ = size] = 0; }

  std::string_view folder() const {
    const size_t slash = text().rfind('/');
    return {text_, slash == std::string_view::npos ? 0 : slash};
  }

  /// With its leading slash.
  std::string_view last() const { return {text_ + folder().size(), size_ - folder().size()}; }

  long read_link(const char* link, long folder = AT_FDCWD) {
    return take(sys(SYS_readlinkat, folder, link, text_, sizeof text_ - 1));
  }

  long read_working_folder() {
    const long size = sys(SYS_getcwd, text_, sizeof text_);
    return take(size < 0 ? size : size - 1);
  }

 private:
  long take(long size) {
    too_long_ = false;
    cut(size < 0 ? 0 : size);
    return size < 0 ? size : 0;
  }

  char text_[PATH_MAX];
  size_t size_ = 0;
  bool too_long_ = false;
};

// `substr` can throw, and so needs the C++ runtime.
inline std::string_view before(std::string_view text, size_t count) {
  text.remove_suffix(count < text.size() ? text.size() - count : 0);
  return text;
}

inline std::string_view after(std::string_view text, size_t count) {
  text.remove_prefix(count < text.size() ? count : text.size());
  return text;
}

/// Removes the text up to the first separator, and returns it.
inline std::string_view take_until(std::string_view& text, char separator) {
  const std::string_view first = before(text, text.find(separator));
  text = after(text, first.size() + 1);
  return first;
}

}  // namespace misstep::shadow

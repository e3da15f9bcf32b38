#pragma once

#include <filesystem>
#include <functional>
#include <string>
#include <string_view>
#include <utility>

namespace misstep {

/// Owns a file descriptor.
class Descriptor {
 public:
  Descriptor() = default;
  /// Takes a system call's result, and throws std::system_error with `what` if that is a failure.
  Descriptor(int number, const std::string& what);
  ~Descriptor();
  Descriptor(Descriptor&& other) noexcept : number_(std::exchange(other.number_, -1)) {}
  Descriptor& operator=(Descriptor&& other) noexcept {
    std::swap(number_, other.number_);
    return *this;
  }

  /// -1 if there is none, which poll ignores.
  [[nodiscard]] int number() const { return number_; }
  explicit operator bool() const { return number_ >= 0; }

  /// Writes all of `bytes` to a socket. False if its other end has gone.
  [[nodiscard]] bool send(std::string_view bytes) const;

 private:
  int number_ = -1;
};

/// A listening Unix socket at `path`.
Descriptor listen_at(const std::filesystem::path& path);
Descriptor connect_to(const std::filesystem::path& path);

/// Cuts what arrives on a descriptor into lines.
class LineReader {
 public:
  /// Reads once, which blocks unless poll has just found data, and passes on each line that is now whole.
  /// False at the end of the stream. A last line without a newline is dropped.
  bool read(const Descriptor& from, const std::function<void(std::string_view)>& on_line);

 private:
  std::string pending_;
};

}  // namespace misstep

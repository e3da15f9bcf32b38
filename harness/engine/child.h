#pragma once

#include <sys/types.h>

#include <filesystem>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "harness/support/descriptor.h"

namespace misstep::engine {

/// Changes to this process's environment. Nothing removes the variable.
using Variables = std::map<std::string, std::optional<std::string>>;

/// The first descriptor after the standard three. misstep/probe/server.py looks for its socket there.
inline constexpr int kHandedOnDescriptor = 3;

/// What a child has of this process, beside its socket.
struct Wiring {
  std::filesystem::path output;  ///< Both its output streams are appended to this. Empty: they are this process's.
  int handed_on = -1;            ///< Becomes its kHandedOnDescriptor.
  /// It stays in this process's group. In its own, it does not get Ctrl-C, and so is still there to clean up.
  bool foreground = false;
};

/// The one place where misstep starts a process, which is misstep-worker or misstep-reaper. Its standard input is a
/// socket, and when that closes it kills all that it has started and exits. The kernel closes the socket however
/// misstep ends, so nothing outlives misstep, even after SIGKILL.
class Child {
 public:
  /// `words` start with the program's path. Throws std::system_error.
  Child(std::vector<std::string> words, const Variables& variables, const Wiring& wiring = {});
  /// Hangs up, and waits for it to exit.
  ~Child();
  Child(const Child&) = delete;
  Child& operator=(const Child&) = delete;

  [[nodiscard]] const Descriptor& socket() const { return socket_; }
  /// Stays valid, as the child is reaped only by the destructor.
  [[nodiscard]] pid_t pid() const { return pid_; }

 private:
  Descriptor socket_;
  pid_t pid_ = 0;
};

/// The null-terminated array that exec takes. It points into `words`.
std::vector<char*> pointers_to(std::vector<std::string>& words);

}  // namespace misstep::engine

#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "harness/engine/child.h"
#include "harness/support/descriptor.h"

namespace misstep::engine {

/// What a shell exits with when it cannot start a command.
inline constexpr int kCannotStart = 127;

/// A program and its arguments. No shell ever sees them.
struct Invocation {
  std::vector<std::string> words;
  std::filesystem::path folder;  ///< Empty for this process's.
  Variables variables;
};

/// Asks for a process that reads and writes the terminal, and gets its Ctrl-C.
struct OnTerminal {};

/// A process of the user's, with all that it starts. None of them outlives this.
class Process {
 public:
  /// Under misstep-reaper, with no input and no terminal. `handed_on` becomes its kHandedOnDescriptor.
  Process(const Invocation& invocation, const std::filesystem::path& output, const Descriptor& handed_on = {});
  Process(const Invocation& invocation, OnTerminal);
  /// Forked by a server, which answers on `connection` as the reaper does. Without one, it could not be started.
  explicit Process(Descriptor connection);
  ~Process();
  Process(const Process&) = delete;
  Process& operator=(const Process&) = delete;

  /// To poll before `read`. -1 once it has ended.
  [[nodiscard]] int descriptor() const { return wait_status_ ? -1 : control().number(); }
  void read();
  [[nodiscard]] const std::optional<int>& wait_status() const { return wait_status_; }
  /// Sends SIGTERM to it alone. Not for a forked one.
  void terminate() const;
  /// Starts to kill it and all that it has started, without waiting.
  void hang_up() const;

 private:
  [[nodiscard]] const Descriptor& control() const { return reaper_ ? reaper_->socket() : connection_; }

  std::optional<Child> reaper_;
  Descriptor connection_;
  LineReader reader_;
  std::optional<int> wait_status_;
};

/// Such as "exited with code 1".
std::string describe_exit(int wait_status);

}  // namespace misstep::engine

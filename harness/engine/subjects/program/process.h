#pragma once

#include <sys/types.h>

#include <filesystem>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "harness/support/descriptor.h"

namespace misstep::engine::program {

using Variables = std::map<std::string, std::string>;

/// A process of the user's, with all that it starts. None of them outlives this.
class Process {
 public:
  /// Under misstep-keeper, with `variables` laid over this process's own. `handed_on` becomes its descriptor 3.
  Process(const std::vector<std::string>& command, const std::filesystem::path& directory, const Variables& variables,
          const std::filesystem::path& output, const Descriptor& handed_on = {});
  /// Forked by a server, which answers on `connection` as a keeper does.
  explicit Process(Descriptor connection) : control_(std::move(connection)) {}
  ~Process();
  Process(const Process&) = delete;
  Process& operator=(const Process&) = delete;

  /// To poll before `read`. -1 once it has ended.
  [[nodiscard]] int descriptor() const { return wait_status_ ? -1 : control_.number(); }
  void read();
  [[nodiscard]] const std::optional<int>& wait_status() const { return wait_status_; }
  /// Starts to kill it, without waiting.
  void hang_up() const;

 private:
  Descriptor control_;
  pid_t keeper_ = 0;
  LineReader reader_;
  std::optional<int> wait_status_;
};

/// Such as "exited with code 1".
std::string describe_exit(int wait_status);

}  // namespace misstep::engine::program

#pragma once

#include <cstddef>
#include <functional>
#include <memory>
#include <vector>

#include "harness/engine/runner.h"

namespace misstep::engine {

/// Runners that work side by side, each with a worker of its own.
class Pool {
 public:
  Pool(const std::filesystem::path& worker_program, std::size_t runners);

  /// Calls `job` for each index below `count`, on as many threads as there are runners. After an interrupt, it starts
  /// no more and returns.
  void for_each(std::size_t count, const std::function<void(Runner&, std::size_t)>& job);

  Runner& front() { return *runners_.front(); }
  /// Empty if no worker has started.
  [[nodiscard]] std::string torch_version() const;

 private:
  std::vector<std::unique_ptr<Runner>> runners_;
};

}  // namespace misstep::engine

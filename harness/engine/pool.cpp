#include "harness/engine/pool.h"

#include <algorithm>
#include <atomic>
#include <thread>

#include "harness/engine/interrupt.h"

namespace misstep::engine {

Pool::Pool(const std::filesystem::path& worker_program, std::size_t runners) {
  while (runners_.size() < std::max<std::size_t>(runners, 1))
    runners_.push_back(std::make_unique<Runner>(worker_program));
}

void Pool::for_each(std::size_t count, const std::function<void(Runner&, std::size_t)>& job) {
  std::atomic<std::size_t> next = 0;
  std::vector<std::jthread> threads;
  threads.reserve(runners_.size());
  for (const auto& runner : runners_) {
    threads.emplace_back([&] {
      try {
        for (std::size_t index = 0; !interrupted() && (index = next++) < count;) job(*runner, index);
      } catch (const Interrupted&) {
        return;
      }
    });
  }
}

std::string Pool::torch_version() const {
  for (const auto& runner : runners_) {
    if (!runner->torch_version().empty()) return runner->torch_version();
  }
  return "";
}

}  // namespace misstep::engine

// Counts and limits the memory of a script's tensors. harness/python/misstep/probe/allocator.py loads it once PyTorch
// is there, and it stands in front of PyTorch's own CPU allocator.

#include <c10/core/CPUAllocator.h>
#include <c10/util/Exception.h>
#include <pthread.h>
#include <torch/version.h>
#include <unistd.h>

#include <algorithm>
#include <cstdint>
#include <mutex>
#include <span>
#include <string>
#include <unordered_map>
#include <utility>

namespace {

/// Other threads' allocations come at no fixed moment, and would make the count differ from run to run.
thread_local bool is_counted_thread = false;

class CountingAllocator final : public c10::Allocator {
 public:
  c10::DataPtr allocate(std::size_t size) override {
    const bool counts = is_counted_thread && *aside == 0 && size > 0;
    const auto bytes = static_cast<std::int64_t>(size);
    if (counts) admit(bytes);
    c10::DataPtr block = inner->allocate(size);
    void* data = block.release_context();
    if (counts) {
      const std::lock_guard lock(mutex);
      blocks[data] = bytes;
      peak = std::max(peak, live += bytes);
    }
    return {data, data, &release, block.device()};
  }
  [[nodiscard]] c10::DeleterFnPtr raw_deleter() const override { return &release; }
  void copy_data(void* to, const void* from, std::size_t bytes) const override { inner->copy_data(to, from, bytes); }

  c10::Allocator* inner = nullptr;
  const int* aside = nullptr;  ///< Above zero while the probe itself is at work.
  void (*on_refusal)() = nullptr;
  std::int64_t limit = INT64_MAX;
  pid_t limited_process = 0;  ///< A data loader's worker inherits the limit, and is not held to it.
  std::mutex mutex;
  std::unordered_map<void*, std::int64_t> blocks;
  std::int64_t live = 0;
  std::int64_t peak = 0;

 private:
  void admit(std::int64_t bytes) {
    if (limit == INT64_MAX) return;
    std::unique_lock lock(mutex);
    const std::int64_t used = live;
    lock.unlock();
    if (bytes <= limit - used || getpid() != limited_process) return;
    // Lifted until the next batch begins, which a loop that cannot even fetch its data would never let happen.
    const std::int64_t most = std::exchange(limit, INT64_MAX);
    on_refusal();
    // Handlers test for either the type or these words.
    C10_THROW_ERROR(OutOfMemoryError, "CUDA out of memory (injected by misstep): an allocation of " +
                                          std::to_string(bytes) + " bytes does not fit, as " + std::to_string(used) +
                                          " of " + std::to_string(most) + " are in use");
  }

  /// Also for blocks from before it was installed, as oneDNN frees through whichever allocator is the current one.
  static void release(void* data);
};

/// Never destroyed: tensors in static objects are freed through it at exit.
CountingAllocator& counting() {
  static auto* const allocator = new CountingAllocator;
  return *allocator;
}

void CountingAllocator::release(void* data) {
  CountingAllocator& self = counting();
  {
    const std::lock_guard lock(self.mutex);
    if (const auto block = self.blocks.extract(data)) self.live -= block.mapped();
  }
  self.inner->raw_deleter()(data);
}

}  // namespace

#pragma GCC visibility push(default)
extern "C" {

/// Of the headers that it was built with, such as 210 for 2.10.
int misstep_torch_version() { return 100 * TORCH_VERSION_MAJOR + TORCH_VERSION_MINOR; }

/// Once, from the thread that is to be counted. False if the script has an allocator that it cannot stand in front of.
bool misstep_install(const int* aside, void (*on_refusal)()) {
  CountingAllocator& self = counting();
  c10::Allocator* const present = c10::GetCPUAllocator();
  if (present != c10::GetDefaultCPUAllocator() || present->raw_deleter() == nullptr) return false;
  self.inner = present;
  self.aside = aside;
  self.on_refusal = on_refusal;
  is_counted_thread = true;
  const auto unlock = [] { counting().mutex.unlock(); };
  pthread_atfork([] { counting().mutex.lock(); }, unlock, unlock);
  c10::SetCPUAllocator(&self, /*priority=*/1);
  return c10::GetCPUAllocator() == &self;
}

void misstep_set_limit(std::int64_t bytes) {
  counting().limit = bytes;
  counting().limited_process = getpid();
}

/// Since the last call.
std::int64_t misstep_take_peak() {
  const std::lock_guard lock(counting().mutex);
  return std::exchange(counting().peak, counting().live);
}

/// Stops counting the blocks that are there, but for these, which are in rising order.
void misstep_count_only(void* const* kept, std::size_t count) {
  CountingAllocator& self = counting();
  const std::lock_guard lock(self.mutex);
  std::erase_if(self.blocks,
                [&](const auto& block) { return !std::ranges::binary_search(std::span(kept, count), block.first); });
  self.live = 0;
  for (const auto& [data, bytes] : self.blocks) self.live += bytes;
}
}
#pragma GCC visibility pop

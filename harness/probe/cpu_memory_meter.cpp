#include <c10/core/CPUAllocator.h>
#include <c10/core/alignment.h>
#include <c10/core/impl/alloc_cpu.h>
#include <c10/util/Exception.h>

#include <algorithm>
#include <cstddef>
#include <mutex>
#include <utility>

#include "harness/probe/memory_meter.h"

namespace misstep::probe {
namespace {

thread_local int asides = 0;

class CpuMemoryMeter final : public MemoryMeter, public c10::Allocator {
 public:
  static CpuMemoryMeter& instance() {
    // Never destroyed: tensors in other static objects are freed through it at exit.
    static auto* const meter = new CpuMemoryMeter;
    return *meter;
  }

  c10::DataPtr allocate(std::size_t bytes) override {
    if (bytes == 0) return {nullptr, nullptr, &release, c10::Device(c10::kCPU)};
    const std::int64_t counted = asides > 0 ? 0 : static_cast<std::int64_t>(bytes);
    if (counted > 0) admit(counted);
    // oneDNN frees through raw_deleter, with the bare pointer, so each block carries its size in front of it.
    auto* block = static_cast<std::byte*>(c10::alloc_cpu(bytes + c10::gAlignment));
    *reinterpret_cast<std::int64_t*>(block) = counted;
    return {block + c10::gAlignment, block + c10::gAlignment, &release, c10::Device(c10::kCPU)};
  }
  [[nodiscard]] c10::DeleterFnPtr raw_deleter() const override { return &release; }
  void copy_data(void* to, const void* from, std::size_t bytes) const override { default_copy_data(to, from, bytes); }

  void set_limit(std::optional<std::int64_t> bytes) override { limit_ = bytes; }
  void fail_next() override { armed_ = true; }
  bool disarm() override {
    armed_ = false;
    return std::exchange(struck_, false);
  }
  [[nodiscard]] std::int64_t refusals() const override { return refusals_; }
  [[nodiscard]] std::int64_t peak_bytes() const override { return peak_bytes_; }
  void adopt(const c10::StorageImpl& storage) override {
    if (storage.allocator() == this || storage.device_type() != c10::kCPU) return;
    const std::lock_guard lock(mutex_);
    peak_bytes_ = std::max(peak_bytes_, live_bytes_ += static_cast<std::int64_t>(storage.nbytes()));
  }
  void restart_peak() override {
    const std::lock_guard lock(mutex_);
    peak_bytes_ = live_bytes_;
  }

 private:
  CpuMemoryMeter() { c10::SetCPUAllocator(this, /*priority=*/1); }

  void begin_aside() override { ++asides; }
  void end_aside() override { --asides; }

  void admit(std::int64_t bytes) {
    std::unique_lock lock(mutex_);
    const bool strikes = std::exchange(armed_, false);
    const std::int64_t used = live_bytes_;
    const std::int64_t limit = limit_.value_or(used + bytes);
    if (!strikes && used + bytes <= limit) {
      peak_bytes_ = std::max(peak_bytes_, live_bytes_ += bytes);
      return;
    }
    struck_ = struck_ || strikes;
    ++refusals_;
    lock.unlock();
    TORCH_CHECK_WITH(OutOfMemoryError, !strikes, "an allocation of ", bytes, " bytes failed");
    C10_THROW_ERROR(OutOfMemoryError,
                    c10::str("an allocation of ", bytes, " bytes does not fit: ", used, " of ", limit, " are in use"));
  }

  static void release(void* data) {
    if (data == nullptr) return;
    std::byte* block = static_cast<std::byte*>(data) - c10::gAlignment;
    {
      const std::lock_guard lock(instance().mutex_);
      instance().live_bytes_ -= *reinterpret_cast<std::int64_t*>(block);
    }
    c10::free_cpu(block);
  }

  std::mutex mutex_;
  std::optional<std::int64_t> limit_;
  bool armed_ = false;
  bool struck_ = false;
  std::int64_t refusals_ = 0;
  std::int64_t live_bytes_ = 0;
  std::int64_t peak_bytes_ = 0;
};

}  // namespace

MemoryMeter& cpu_memory_meter() { return CpuMemoryMeter::instance(); }

}  // namespace misstep::probe

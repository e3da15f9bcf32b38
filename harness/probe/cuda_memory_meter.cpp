// The caching allocator applies its limit to the segments that it has reserved, not to the tensors in them. So the peak
// is one of reserved bytes too, with cuBLAS's workspaces in it, and a run that is limited to its own peak is refused
// nothing. The probe allocates from a private pool, whose segments are added to the limit and taken off the peak.

#include <ATen/Context.h>
#include <ATen/cuda/MemPool.h>
#include <c10/cuda/CUDACachingAllocator.h>
#include <c10/cuda/CUDAException.h>
#include <c10/cuda/CUDAGuard.h>
#include <c10/util/ScopeExit.h>

#include <algorithm>
#include <cmath>
#include <mutex>
#include <utility>

#include "harness/probe/memory_meter.h"

namespace misstep::probe {
namespace {

namespace cache = c10::cuda::CUDACachingAllocator;

thread_local int cuda_asides = 0;

class CudaMemoryMeter final : public MemoryMeter {
 public:
  explicit CudaMemoryMeter(c10::DeviceIndex device) : device_(device) {
    at::globalContext().lazyInitDevice(c10::kCUDA);
    TORCH_CHECK(cache::name() == "native", "misstep measures memory through the native caching allocator, and ",
                "PYTORCH_ALLOC_CONF or PYTORCH_CUDA_ALLOC_CONF has chosen ", cache::name());
    const c10::cuda::CUDAGuard on_device(device_);
    std::size_t free_bytes = 0;
    C10_CUDA_CHECK(cudaMemGetInfo(&free_bytes, &total_bytes_));
    // This reference is never given back, so emptying the cache leaves the pool's segments alone.
    cache::createOrIncrefPool(device_, pool_);
  }

  [[nodiscard]] c10::DeviceIndex device() const { return device_; }

  void set_limit(std::optional<std::int64_t> bytes) override {
    const std::lock_guard lock(mutex_);
    if (std::exchange(limit_, bytes) == bytes) return;
    // A cached segment is handed out without a look at the limit.
    if (limit_ && reserved().current - own_bytes_ > *limit_) cache::emptyCache();
    apply_limit();
  }

  void fail_next() override try {
    const std::lock_guard lock(mutex_);
    const c10::cuda::CUDAGuard on_device(device_);
    struck_ = true;
    // With no allowance the allocator refuses by itself, and takes no memory from the other ranks on this GPU to try.
    cache::setMemoryFraction(0, device_);
    const auto restore = c10::make_scope_exit([this] { apply_limit(); });
    cache::get()->allocate(total_bytes_);
  } catch (...) {
    throw;  // Now that the lock is free.
  }

  bool disarm() override {
    const std::lock_guard lock(mutex_);
    return std::exchange(struck_, false);
  }

  [[nodiscard]] std::int64_t refusals() const override { return cache::getDeviceStats(device_).num_ooms; }

  [[nodiscard]] std::int64_t peak_bytes() const override {
    const std::lock_guard lock(mutex_);
    return threads_aside_ > 0 ? peak_bytes_ : std::max(peak_bytes_, reserved().peak - own_bytes_);
  }

  void restart_peak() override {
    const std::lock_guard lock(mutex_);
    peak_bytes_ = loop_bytes_;
  }

 private:
  void begin_aside() override {
    if (cuda_asides++ > 0) return;
    const std::lock_guard lock(mutex_);
    if (threads_aside_++ > 0) return;
    const auto before = reserved();
    peak_bytes_ = std::max(peak_bytes_, before.peak - own_bytes_);
    loop_bytes_ = before.current - own_bytes_;
    // Only for the aside's length: while a pool is open, the allocator does not free its cache to make room.
    cache::beginAllocateToPool(device_, pool_, [](cudaStream_t /*stream*/) { return cuda_asides > 0; });
    if (limit_) apply_limit();
  }

  void end_aside() override {
    if (--cuda_asides > 0) return;
    const std::lock_guard lock(mutex_);
    if (--threads_aside_ > 0) return;
    cache::endAllocateToPool(device_, pool_);
    cache::releasePool(device_, pool_);
    own_bytes_ = reserved().current - loop_bytes_;
    cache::resetPeakStats(device_);
    if (limit_) apply_limit();
  }

  void apply_limit() const {
    // The allocator multiplies the fraction out again and rounds down, which the half byte makes exact.
    const double allowed = limit_ && threads_aside_ == 0 ? static_cast<double>(*limit_ + own_bytes_) + 0.5 : HUGE_VAL;
    cache::setMemoryFraction(std::min(1.0, allowed / static_cast<double>(total_bytes_)), device_);
  }

  [[nodiscard]] c10::CachingAllocator::Stat reserved() const {
    constexpr auto kAllPools = static_cast<std::size_t>(c10::CachingAllocator::StatType::AGGREGATE);
    return cache::getDeviceStats(device_).reserved_bytes[kAllPools];
  }

  const c10::DeviceIndex device_;
  const c10::MempoolId_t pool_ = at::cuda::MemPool::graph_pool_handle();
  std::size_t total_bytes_ = 0;

  mutable std::mutex mutex_;
  std::optional<std::int64_t> limit_;
  bool struck_ = false;
  int threads_aside_ = 0;
  std::int64_t own_bytes_ = 0;   ///< Reserved by the probe's pool.
  std::int64_t loop_bytes_ = 0;  ///< Reserved by all else, when the open aside began.
  std::int64_t peak_bytes_ = 0;  ///< Up to the last aside, at which the allocator's own peak starts afresh.
};

}  // namespace

MemoryMeter& cuda_memory_meter(c10::Device device) {
  const c10::DeviceIndex index = device.has_index() ? device.index() : c10::cuda::current_device();
  // Never destroyed: the allocator may be gone first at exit.
  static auto* const meter = new CudaMemoryMeter(index);
  TORCH_CHECK(meter->device() == index, "a process can probe only one GPU");
  return *meter;
}

}  // namespace misstep::probe

#pragma once

#include <c10/core/Device.h>
#include <c10/core/StorageImpl.h>

#include <cstdint>
#include <optional>

namespace misstep::probe {

/// Counts, limits and fails the tensor allocations of one device.
///
/// A refusal leaves it unlocked. One that nothing catches unwinds nothing, and a terminate handler then uses the meter.
class MemoryMeter {
 public:
  virtual ~MemoryMeter() = default;

  virtual void set_limit(std::optional<std::int64_t> bytes) = 0;
  /// Makes the next allocation throw c10::OutOfMemoryError. It may make that allocation itself, and so throw.
  virtual void fail_next() = 0;
  /// Calls off `fail_next`, and returns whether it has struck since the last call.
  virtual bool disarm() = 0;
  [[nodiscard]] virtual std::int64_t refusals() const = 0;
  [[nodiscard]] virtual std::int64_t peak_bytes() const = 0;
  /// Counts a tensor's storage that was allocated before the meter was installed, as if it stayed for good.
  virtual void adopt(const c10::StorageImpl& /*storage*/) {}
  /// Lets the peak start again from what is in use. Only within an Aside.
  virtual void restart_peak() = 0;

  /// While one lives, allocations are the probe's own: they are neither counted nor refused. They may nest.
  class Aside {
   public:
    explicit Aside(MemoryMeter& meter) : meter_(meter) { meter_.begin_aside(); }
    ~Aside() { meter_.end_aside(); }
    Aside(const Aside&) = delete;
    Aside& operator=(const Aside&) = delete;

   private:
    MemoryMeter& meter_;
  };

 private:
  virtual void begin_aside() = 0;
  virtual void end_aside() = 0;
};

/// Each installs itself in LibTorch at its first call, and stays for the life of the process.
MemoryMeter& cpu_memory_meter();
MemoryMeter& cuda_memory_meter(c10::Device device);

}  // namespace misstep::probe

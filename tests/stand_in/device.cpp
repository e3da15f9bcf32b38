#include "tests/stand_in/device.h"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cstdlib>
#include <cstring>
#include <optional>
#include <random>
#include <string_view>

namespace misstep::stand_in {
namespace {

constexpr int kMostDevices = 2;

thread_local c10::DeviceIndex current = 0;
std::atomic<pid_t> started_by = 0;
std::atomic<bool> is_capturing = false;

c10::Device current_device() { return {kType, current}; }

/// Through the CPU's allocator, so that the probe's memory meter counts and limits it.
struct Allocator final : c10::Allocator {
  c10::DataPtr allocate(std::size_t bytes) override {
    standin_start();
    TORCH_CHECK(!standin_is_in_bad_fork(), "Cannot re-initialize the stand-in device in a forked subprocess");
    TORCH_CHECK(current < standin_count(), "invalid device ordinal");
    c10::DataPtr data = c10::GetCPUAllocator()->allocate(bytes);
    data.unsafe_set_device(current_device());
    return data;
  }
  void copy_data(void* to, const void* from, std::size_t bytes) const override { default_copy_data(to, from, bytes); }
};

/// It has one stream, on which everything has always finished.
struct Guard final : c10::impl::NoOpDeviceGuardImpl<kType> {
  [[nodiscard]] c10::Device getDevice() const override { return current_device(); }
  void setDevice(c10::Device device) const override { uncheckedSetDevice(device); }
  void uncheckedSetDevice(c10::Device device) const noexcept override {
    if (device.has_index()) current = device.index();
  }
  [[nodiscard]] c10::Device exchangeDevice(c10::Device device) const override {
    const c10::Device before = current_device();
    setDevice(device);
    return before;
  }
  [[nodiscard]] c10::DeviceIndex deviceCount() const noexcept override {
    return static_cast<c10::DeviceIndex>(standin_count());
  }
  [[nodiscard]] c10::Stream getStream(c10::Device device) const noexcept override {
    return c10::Stream(c10::Stream::DEFAULT, device.has_index() ? device : current_device());
  }
  [[nodiscard]] c10::Stream getDefaultStream(c10::Device device) const override { return getStream(device); }
  [[nodiscard]] c10::Stream exchangeStream(c10::Stream stream) const noexcept override { return stream; }
  void record(void** /*event*/, const c10::Stream& /*stream*/, c10::DeviceIndex /*index*/,
              c10::EventFlag /*flag*/) const override {}
  void block(void* /*event*/, const c10::Stream& /*stream*/) const override {}
  bool queryEvent(void* /*event*/) const override { return true; }
  void recordDataPtrOnStream(const c10::DataPtr& /*data*/, const c10::Stream& /*stream*/) const override {}
};

struct Hooks final : at::PrivateUse1HooksInterface {
  [[nodiscard]] bool isBuilt() const override { return true; }
  [[nodiscard]] bool isAvailable() const override { return standin_count() > 0; }
  [[nodiscard]] bool hasPrimaryContext(c10::DeviceIndex /*index*/) const override { return standin_is_started(); }
  [[nodiscard]] const at::Generator& getDefaultGenerator(c10::DeviceIndex index) const override {
    return generator(index);
  }
  [[nodiscard]] c10::Allocator* getPinnedMemoryAllocator() const override { return c10::GetCPUAllocator(); }
};

C10_REGISTER_GUARD_IMPL(PrivateUse1, Guard);

// Loading the library registers the device. If that fails, no test can use it, and the process ends.
// NOLINTNEXTLINE(bugprone-throwing-static-initialization)
[[maybe_unused]] const bool kRegistered = [] {
  c10::register_privateuse1_backend("standin");
  c10::SetAllocator(kType, &allocator());
  at::RegisterPrivateUse1HooksInterface(new Hooks);
  return true;
}();

}  // namespace

c10::Allocator& allocator() {
  static auto* const instance = new Allocator;
  return *instance;
}

const at::Generator& generator(c10::DeviceIndex index) {
  // As CUDA's, each begins from a seed of its own unless it is given one.
  static std::optional<at::Generator> generators[kMostDevices];
  std::optional<at::Generator>& chosen = generators[index < 0 ? current : index];
  if (!chosen) chosen = at::detail::createCPUGenerator(std::random_device()());
  return *chosen;
}

}  // namespace misstep::stand_in

namespace device = misstep::stand_in;

int standin_count() {
  const char* visible = std::getenv("CUDA_VISIBLE_DEVICES");
  if (visible == nullptr) return device::kMostDevices;
  const auto commas = static_cast<int>(std::ranges::count(std::string_view(visible), ','));
  return *visible == '\0' ? 0 : std::min(commas + 1, device::kMostDevices);
}

int standin_current() { return device::current; }

void standin_select(int index) { device::current = static_cast<c10::DeviceIndex>(index); }

void standin_start() {
  pid_t nobody = 0;
  device::started_by.compare_exchange_strong(nobody, getpid());
}

bool standin_is_started() { return device::started_by == getpid(); }

bool standin_is_in_bad_fork() { return device::started_by != 0 && !standin_is_started(); }

void standin_seed(int index, std::uint64_t seed) {
  at::Generator(device::generator(static_cast<c10::DeviceIndex>(index))).set_current_seed(seed);
}

std::size_t standin_get_random_state(int index, void* to) {
  const auto state = device::generator(static_cast<c10::DeviceIndex>(index)).unsafeGetGeneratorImpl()->get_state();
  const auto bytes = static_cast<std::size_t>(state->numel());
  if (to != nullptr) std::memcpy(to, state->data(), bytes);
  return bytes;
}

void standin_set_random_state(int index, void* from) {
  c10::GeneratorImpl& chosen = *device::generator(static_cast<c10::DeviceIndex>(index)).unsafeGetGeneratorImpl();
  const auto state = chosen.get_state();
  std::memcpy(state->mutable_data(), from, static_cast<std::size_t>(state->numel()));
  chosen.set_state(*state);
}

void standin_set_capturing(bool capturing) { device::is_capturing = capturing; }

bool standin_is_capturing() { return device::is_capturing; }

#include "trainer/distributed/communicator.h"

#include <c10/core/DeviceGuard.h>

#include <charconv>
#include <cstdlib>
#include <exception>
#include <stdexcept>
#include <string_view>
#include <torch/csrc/distributed/c10d/FileStore.hpp>
#include <torch/csrc/distributed/c10d/PrefixStore.hpp>
#include <torch/csrc/distributed/c10d/ProcessGroupGloo.hpp>
#include <torch/csrc/distributed/c10d/TCPStore.hpp>
#include <utility>
#include <vector>

#include "trainer/distributed/backend.h"

namespace misstep {
namespace {

using Gloo = c10d::ProcessGroupGloo;

class C10dCommunicator : public Communicator {
 public:
  C10dCommunicator(c10::intrusive_ptr<c10d::Backend> backend, bool is_gloo)
      : backend_(std::move(backend)), is_gloo_(is_gloo) {}
  ~C10dCommunicator() override {
    if (is_gloo_) return;
    // A shutdown waits for the collectives in flight, which the peers of a rank that has failed may never finish.
    std::uncaught_exceptions() > 0 ? backend_->abort() : backend_->shutdown();
  }

  [[nodiscard]] int rank() const override { return backend_->getRank(); }
  [[nodiscard]] int size() const override { return backend_->getSize(); }

  Pending all_reduce(const at::Tensor& tensor, const std::string& /*purpose*/) override {
    return start(tensor, [this](auto& tensors) { return backend_->allreduce(tensors); });
  }
  Pending broadcast(const at::Tensor& tensor, const std::string& /*purpose*/) override {
    return start(tensor, [this](auto& tensors) { return backend_->broadcast(tensors); });
  }

 private:
  /// Gloo knows only the CPU and CUDA, so an extension's tensors go through the host.
  static Pending start(const at::Tensor& tensor, const auto& collective) {
    std::vector<at::Tensor> tensors{tensor.is_privateuseone() ? tensor.cpu() : tensor};
    return [work = collective(tensors), tensor, sent = tensors[0]] {
      work->wait();
      if (!sent.is_same(tensor)) tensor.copy_(sent);
    };
  }

  c10::intrusive_ptr<c10d::Backend> backend_;
  bool is_gloo_;
};

/// Whether no two ranks share a GPU. NCCL refuses shared ones, and every rank must pick the same back end.
bool each_has_a_gpu(c10d::Store& store, const Placement& place, at::Device device) {
  if (!device.is_cuda()) return false;
  const bool enough = place.local_size <= cuda_device_count();
  store.set("own-gpu/" + std::to_string(place.rank), std::vector<std::uint8_t>{enough});
  bool all = true;
  for (int rank = 0; rank < place.size; ++rank) all = store.get("own-gpu/" + std::to_string(rank)).at(0) != 0 && all;
  return all;
}

std::unique_ptr<Communicator> connect(const c10::intrusive_ptr<c10d::Store>& store, const Placement& place,
                                      at::Device device, std::chrono::milliseconds timeout,
                                      const std::function<std::shared_ptr<gloo::transport::Device>()>& transport) {
  store->setTimeout(timeout);
  if (each_has_a_gpu(*store, place, device)) {
    const c10::DeviceGuard on_device(device);
    return std::make_unique<C10dCommunicator>(nccl_backend(store, place.rank, place.size, timeout), false);
  }
  const auto options = Gloo::Options::create(timeout);
  options->devices.push_back(transport());
  return std::make_unique<C10dCommunicator>(c10::make_intrusive<Gloo>(store, place.rank, place.size, options), true);
}

std::string variable(const char* name, const char* fallback = nullptr) {
  const char* value = std::getenv(name);
  if (value == nullptr && fallback == nullptr) throw std::runtime_error(std::string(name) + " is not set");
  return value != nullptr ? value : fallback;
}

int number(const char* name, const char* fallback = nullptr) {
  const std::string text = variable(name, fallback);
  int value = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), value);
  if (error != std::errc() || end != text.data() + text.size() || value < 0) {
    throw std::runtime_error(std::string(name) + " must be a whole number, not \"" + text + "\"");
  }
  return value;
}

}  // namespace

at::Device cuda_device_for(int local_rank) {
  const int count = cuda_device_count();
  if (count == 0) throw std::runtime_error(built_with_cuda() ? "no GPU was found" : "misstep was built without CUDA");
  return {at::kCUDA, static_cast<at::DeviceIndex>(local_rank % count)};
}

std::unique_ptr<Communicator> connect_locally(const std::filesystem::path& store, int rank, int size, at::Device device,
                                              std::chrono::milliseconds timeout) {
  // NCCL listens on the loopback interface only when it is told to.
  if (device.is_cuda()) setenv("NCCL_SOCKET_IFNAME", "lo", /*overwrite=*/1);
  return connect(c10::make_intrusive<c10d::FileStore>(store.string(), size), {rank, size, rank, size}, device, timeout,
                 [] { return Gloo::createDeviceForHostname("127.0.0.1"); });
}

Placement torchrun_placement() {
  return {number("RANK", "0"), number("WORLD_SIZE", "1"), number("LOCAL_RANK", "0"), number("LOCAL_WORLD_SIZE", "1")};
}

std::unique_ptr<Communicator> connect_torchrun(at::Device device, std::chrono::milliseconds timeout) {
  const Placement place = torchrun_placement();
  if (place.size <= 1) return nullptr;
  c10d::TCPStoreOptions options;
  options.port = static_cast<std::uint16_t>(number("MASTER_PORT"));
  // torchrun's agent usually serves the store itself, and keeps it across restarts of the ranks.
  options.isServer = place.rank == 0 && variable("TORCHELASTIC_USE_AGENT_STORE", "False") != "True";
  options.waitWorkers = false;
  options.timeout = timeout;
  const auto store =
      c10::make_intrusive<c10d::PrefixStore>("misstep/" + variable("TORCHELASTIC_RESTART_COUNT", "0"),
                                             c10::make_intrusive<c10d::TCPStore>(variable("MASTER_ADDR"), options));
  return connect(store, place, device, timeout, [] {
    const std::string interface = variable("GLOO_SOCKET_IFNAME", "");
    return interface.empty() ? Gloo::createDefaultDevice() : Gloo::createDeviceForInterface(interface);
  });
}

}  // namespace misstep

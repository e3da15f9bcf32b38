#pragma once

#include <ATen/core/Tensor.h>

#include <chrono>
#include <filesystem>
#include <functional>
#include <memory>
#include <string>

namespace misstep {

/// The collectives that the trainer needs. `purpose` says what one is for, in words that every rank shares.
class Communicator {
 public:
  /// Waits until the result is in the tensor.
  using Pending = std::function<void()>;

  virtual ~Communicator() = default;
  [[nodiscard]] virtual int rank() const = 0;
  [[nodiscard]] virtual int size() const = 0;
  /// Sums `tensor` over the ranks, in place.
  virtual Pending all_reduce(const at::Tensor& tensor, const std::string& purpose) = 0;
  /// Overwrites `tensor` with rank 0's.
  virtual Pending broadcast(const at::Tensor& tensor, const std::string& purpose) = 0;
};

inline constexpr std::chrono::milliseconds kCollectiveTimeout = std::chrono::minutes(30);

/// The GPU for one of a machine's ranks: its own if there are enough. Throws if there is none.
at::Device cuda_device_for(int local_rank);

/// Joins the ranks of one machine, through a file that they share and the loopback interface.
/// The back end is NCCL if each rank has a GPU of its own, and otherwise Gloo.
std::unique_ptr<Communicator> connect_locally(const std::filesystem::path& store, int rank, int size, at::Device device,
                                              std::chrono::milliseconds timeout = kCollectiveTimeout);

/// Where torchrun put this process. Outside torchrun it is the only rank.
struct Placement {
  int rank = 0;
  int size = 1;
  int local_rank = 0;
  int local_size = 1;
};
Placement torchrun_placement();

/// Joins the ranks that torchrun started, on any number of machines. Null when there is only one.
std::unique_ptr<Communicator> connect_torchrun(at::Device device,
                                               std::chrono::milliseconds timeout = kCollectiveTimeout);

}  // namespace misstep

#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "trainer/distributed/communicator.h"
#include "trainer/kernels/kernels.h"
#include "trainer/observer.h"
#include "trainer/policy.h"
#include "trainer/state/flat_state.h"

namespace misstep {

/// The rules that `policy` gives the device, less those that differ between windows.
kernels::GuardRules guard_rules(const Policy& policy, int rank);

/// Holds the loss scale, the patience count and each window's decision on the device, in one block that the host
/// reads with one copy. Only `measure` allocates, and only `read` waits for the device.
class UpdateGuard {
 public:
  /// The start of the block. The ballots and the replicas' digests follow it.
  struct Status {
    kernels::GuardState state;
    kernels::Decision decision;
    kernels::GradientStats found;    ///< Of the gradient as it arrived.
    kernels::GradientStats cleared;  ///< Of the gradient after its non-finite tensors were zeroed.
    kernels::Summary weights;
  };

  UpdateGuard(const Policy& policy, const FlatState& flat, int rank, Observer& observer);

  [[nodiscard]] const at::Tensor& scale() const { return scale_; }
  [[nodiscard]] const at::Tensor& patience() const { return patience_; }

  /// `loss` is an fp32 scalar.
  void note_loss(const at::Tensor& loss, std::int64_t units);
  /// The first pass over the gradients, unless `parts` has measured them. With `clear_nonfinite`, it also zeroes each
  /// tensor that is not finite.
  void measure(bool clear_nonfinite, std::optional<std::span<const kernels::GradientStats>> parts = std::nullopt);
  /// Returns the tensor that the ranks must sum for each to hold every ballot.
  const at::Tensor& cast_ballot(const kernels::Tally& tally);
  void decide(const kernels::GuardRules& rules);
  /// The second pass.
  void update(const kernels::Update& update);
  /// Returns the tensor that the ranks must sum for each to hold every digest of the weights, and every scale.
  const at::Tensor& digest_replica();

  const Status& read();
  /// As of the last `read`.
  [[nodiscard]] const Status& last_read() const;
  [[nodiscard]] bool replicas_differ() const;
  void restore(const kernels::GuardState& state);

 private:
  [[nodiscard]] Status* status() const { return static_cast<Status*>(block_.data_ptr()); }
  [[nodiscard]] at::Tensor field(std::size_t offset, std::size_t bytes, at::ScalarType type) const;

  const FlatState& flat_;
  Observer& observer_;
  int rank_;
  int ranks_;
  bool cleared_ = false;
  std::unique_ptr<kernels::FusedKernels> kernels_;
  std::vector<at::Tensor> gradient_views_;
  at::Tensor block_;
  at::Tensor host_block_;
  at::Tensor digest_scratch_;
  // Views of the block.
  at::Tensor scale_;
  at::Tensor patience_;
  at::Tensor ballots_;
  at::Tensor replicas_;
};

}  // namespace misstep

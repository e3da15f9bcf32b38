#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <vector>

#include "trainer/distributed/communicator.h"
#include "trainer/observer.h"
#include "trainer/state/flat_state.h"
#include "trainer/state/gradient_sum.h"

namespace misstep {

/// Autograd hands a GPU's work to a thread of its own, which would still be freeing a failed pass's graph while the
/// loop retries, and which takes a second cuBLAS workspace. With one device there is nothing to gain from it.
void backward_on_this_thread(const at::Tensor& output, const at::Tensor& seed);

/// Moves each backward pass's gradients into the window's sum, and sums that over the ranks, once per window.
///
/// Buckets leave in a fixed order, last layer first, and a rank can send them without having run a backward pass.
/// c10d::Reducer cannot, which is why a rank that skips a batch hangs DistributedDataParallel.
class GradientBuckets {
 public:
  GradientBuckets(const std::vector<Parameter>& parameters, const FlatState& flat, Communicator* communicator,
                  Observer& observer, std::int64_t bucket_bytes);
  ~GradientBuckets();
  GradientBuckets(const GradientBuckets&) = delete;
  GradientBuckets& operator=(const GradientBuckets&) = delete;

  [[nodiscard]] GradientSum& sum() { return sum_; }
  [[nodiscard]] const GradientSum& sum() const { return sum_; }

  void open_window(std::int64_t index);

  struct Mode {
    bool undoable = false;  ///< If the pass fails, the sum must be as it was before.
    bool overlap = false;   ///< It is the window's last pass: send each bucket as soon as it is complete.
  };
  void backward(const at::Tensor& loss, const at::Tensor& seed, Mode mode);

  /// Undoes a pass that threw, if it was undoable and no bucket has left, and frees what it left behind.
  void abandon_backward();

  void send_rest();
  void wait();
  [[nodiscard]] bool any_sent() const { return sent_ > 0; }
  [[nodiscard]] bool all_sent() const { return sent_ == buckets_.size(); }

 private:
  struct Bucket {
    std::size_t first = 0;
    std::size_t end = 0;
    at::Tensor gradients;
  };

  void on_gradient(std::size_t parameter);
  void accumulate(std::size_t first, std::size_t end);
  void send_next();

  const std::vector<Parameter>& parameters_;
  Communicator* communicator_;
  Observer& observer_;
  GradientSum sum_;
  std::vector<Bucket> buckets_;  ///< None on a single rank.
  std::vector<bool> arrived_;
  std::vector<Communicator::Pending> pending_;
  at::Tensor idle_leaf_;
  at::Tensor idle_seed_;
  Mode mode_;
  bool in_backward_ = false;
  bool sum_is_empty_ = true;
  std::size_t sent_ = 0;
  std::int64_t window_ = 0;
};

}  // namespace misstep

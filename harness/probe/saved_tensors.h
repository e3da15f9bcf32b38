#pragma once

#include <ATen/core/Tensor.h>

#include <atomic>
#include <cstdint>
#include <memory>
#include <unordered_set>
#include <vector>

#include "harness/history/events.h"

namespace misstep::probe {

/// Counts the tensors that autograd has saved and not yet freed, by the pass that saved them. It holds no graph.
/// A process may have one at a time.
class SavedTensors {
 public:
  struct Pass {
    std::int64_t batch = 0;
    std::atomic<std::int64_t> tensors = 0;
    std::atomic<std::int64_t> bytes = 0;
    std::atomic<Precision> precision = Precision::fp32;
  };

  /// Weights are saved too, but keeping them costs nothing, so their bytes are not counted.
  explicit SavedTensors(const std::vector<at::Tensor>& parameters);
  ~SavedTensors();
  SavedTensors(const SavedTensors&) = delete;
  SavedTensors& operator=(const SavedTensors&) = delete;

  /// Writes what earlier passes still hold into `event`.
  void begin_pass(std::int64_t batch, history::Forward& event);
  /// The half precision that the current pass has saved a tensor in, or fp32.
  [[nodiscard]] Precision precision() const { return passes_.back()->precision; }

  /// Counts a tensor toward the current pass, and returns that pass and the bytes to take off it again.
  std::pair<std::shared_ptr<Pass>, std::int64_t> count(const at::Tensor& tensor);

 private:
  std::unordered_set<const c10::StorageImpl*> weights_;
  std::vector<std::shared_ptr<Pass>> passes_;
};

}  // namespace misstep::probe

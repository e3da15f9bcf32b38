#pragma once

#include <ATen/core/Tensor.h>

#include <vector>

#include "trainer/model.h"

namespace misstep {

/// A copy of a model's buffers. Saving and restoring allocate nothing, so they work when memory has run out.
class BufferSnapshot {
 public:
  BufferSnapshot() = default;
  explicit BufferSnapshot(const std::vector<Buffer>& buffers) {
    for (const Buffer& buffer : buffers) {
      // Writing through variable_data leaves the version alone, which a pending backward pass would object to.
      live_.push_back(buffer.tensor.variable_data());
      saved_.push_back(live_.back().clone());
    }
  }

  void save() const {
    for (std::size_t i = 0; i < live_.size(); ++i) saved_[i].copy_(live_[i]);
  }
  void restore() const {
    for (std::size_t i = 0; i < live_.size(); ++i) live_[i].copy_(saved_[i]);
  }
  /// In the order of the model's buffers.
  [[nodiscard]] const std::vector<at::Tensor>& saved() const { return saved_; }

 private:
  std::vector<at::Tensor> live_;
  std::vector<at::Tensor> saved_;
};

}  // namespace misstep

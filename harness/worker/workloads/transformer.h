#pragma once

#include <string>
#include <vector>

#include "harness/worker/workloads/network.h"

namespace misstep::workloads {

/// Pre-norm attention blocks over an fp32 stream, and a last norm.
class Transformer {
 public:
  explicit Transformer(Network& network);

  /// `visible` is [samples, 1, queries or 1, keys].
  at::Tensor operator()(at::Tensor stream, const at::Tensor& visible, ForwardPass& pass) const;

 private:
  struct Block {
    std::string name;
    LayerNorm attention_norm;
    Linear projections;
    Linear mixer;
    LayerNorm feed_norm;
    Linear expand;
    Linear contract;
  };

  [[nodiscard]] at::Tensor attend(const Block& block, const at::Tensor& stream, const at::Tensor& hidden_keys) const;

  const Network& network_;
  std::vector<Block> blocks_;
  LayerNorm last_norm_;
};

}  // namespace misstep::workloads

#include "harness/worker/workloads/transformer.h"

#include <ATen/ops/gelu.h>

#include <cmath>
#include <numeric>

namespace misstep::workloads {
namespace {

/// The feed-forward layer's width over the stream's, as in the original Transformer.
constexpr std::int64_t kFeedForwardRatio = 4;
/// More would leave a narrow model's heads next to no width. There are fewer if this does not divide it.
constexpr std::int64_t kMostHeads = 4;
/// Its softmax is 0 beside any real score, and a row of nothing else stays finite.
constexpr double kMaskedScore = -1e9;

}  // namespace

Transformer::Transformer(Network& network) : network_(network) {
  const std::int64_t width = network.workload.width;
  for (std::int64_t i = 0; i < network.workload.depth; ++i) {
    const std::string name = "layers." + std::to_string(i);
    blocks_.push_back({name, network.add_layer_norm(name + ".attention_norm", width),
                       network.add_linear(name + ".projections", width, 3 * width),
                       network.add_linear(name + ".mixer", width, width),
                       network.add_layer_norm(name + ".feed_norm", width),
                       network.add_linear(name + ".expand", width, kFeedForwardRatio * width),
                       network.add_linear(name + ".contract", kFeedForwardRatio * width, width)});
  }
  last_norm_ = network.add_layer_norm("norm", width);
}

at::Tensor Transformer::operator()(at::Tensor stream, const at::Tensor& visible, ForwardPass& pass) const {
  const at::Tensor hidden_keys = visible.logical_not();
  for (const Block& block : blocks_) {
    const auto run = [this, &block, &pass, hidden_keys](const at::Tensor& input) {
      const at::Tensor mixed =
          input + network_.dropout(pass.output(block.name + ".attention", attend(block, input, hidden_keys)));
      return mixed + network_.dropout(block.contract(at::gelu(block.expand(block.feed_norm(mixed)))));
    };
    stream = pass.output(block.name, pass.checkpoint(run, stream));
  }
  return last_norm_(stream);
}

at::Tensor Transformer::attend(const Block& block, const at::Tensor& stream, const at::Tensor& hidden_keys) const {
  const std::int64_t width = stream.size(2);
  const std::int64_t heads = std::gcd(width, kMostHeads);
  const std::int64_t head_width = width / heads;
  const std::vector<at::Tensor> parts = block.projections(block.attention_norm(stream))
                                            .view({stream.size(0), stream.size(1), 3, heads, head_width})
                                            .permute({2, 0, 3, 1, 4})
                                            .unbind();
  const at::Tensor keys = parts[1].transpose(2, 3);
  const double shrink = 1 / std::sqrt(head_width);
  // The careless form can overflow before it scales down, and a row of nothing but -inf has a softmax of NaN.
  const at::Tensor scores = network_.workload.guards
                                ? (parts[0] * shrink).matmul(keys).to(at::kFloat).masked_fill(hidden_keys, kMaskedScore)
                                : (parts[0].matmul(keys) * shrink).masked_fill(hidden_keys, -HUGE_VAL);
  return block.mixer(scores.softmax(3).matmul(parts[2]).transpose(1, 2).flatten(2));
}

}  // namespace misstep::workloads

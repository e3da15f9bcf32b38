#include <ATen/ops/embedding.h>
#include <ATen/ops/ones.h>

#include "harness/worker/workloads/transformer.h"

namespace misstep::workloads {
namespace {

class LanguageModel : public Classifier {
 public:
  explicit LanguageModel(const Blueprint& blueprint)
      : Classifier(blueprint),
        tokens_(add_parameter("embedding.tokens", normal({task.classes, workload.width}))),
        positions_(add_parameter("embedding.positions", normal({task.positions, workload.width}))),
        transformer_(*this),
        head_(add_linear("head", workload.width, task.classes)),
        causal_(at::ones({task.positions, task.positions}, at::device(device).dtype(at::kBool)).tril()) {}

  at::Tensor logits(const Batch& batch, ForwardPass& pass) override {
    const at::Tensor stream = at::embedding(tokens_, batch.tensors[kInputs].to(at::kLong)) + positions_;
    const at::Tensor visible = valid_positions(batch).view({-1, 1, 1, task.positions}) & causal_;
    return pass.output("head", head_(transformer_(pass.output("embedding", stream), visible, pass)));
  }

 private:
  at::Tensor tokens_;
  at::Tensor positions_;
  Transformer transformer_;
  Linear head_;
  at::Tensor causal_;
};

}  // namespace

std::unique_ptr<Network> make_lm(const Blueprint& blueprint) { return std::make_unique<LanguageModel>(blueprint); }

}  // namespace misstep::workloads

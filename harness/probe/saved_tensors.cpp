#include "harness/probe/saved_tensors.h"

#include <torch/csrc/autograd/engine.h>

#include <tuple>

namespace misstep::probe {
namespace {

SavedTensors* active = nullptr;

class CountedTensor : public torch::autograd::SavedVariableHooks {
 public:
  ~CountedTensor() override {
    if (!pass_) return;
    --pass_->tensors;
    pass_->bytes -= bytes_;
  }

  void call_pack_hook(const at::Tensor& tensor) override {
    // Without its autograd part, which would tie an output to the node that holds it.
    data_ = tensor.tensor_data();
    version_ = data_._version();
    if (active != nullptr) std::tie(pass_, bytes_) = active->count(tensor);
  }

  at::Tensor call_unpack_hook() override {
    // Autograd leaves this test to the hooks, and a probed loop must fail where the plain one would.
    TORCH_CHECK(data_._version() == version_,
                "one of the variables needed for gradient computation has been modified by an inplace operation");
    return data_;
  }

 private:
  at::Tensor data_;
  std::int64_t version_ = 0;
  std::shared_ptr<SavedTensors::Pass> pass_;
  std::int64_t bytes_ = 0;
};

/// LibTorch's public saved-tensor hooks take Python objects. The engine is where C++ can supply its own.
struct CountingEngine : torch::autograd::Engine {
  static torch::autograd::Engine& instance() {
    static auto* const engine = new CountingEngine;
    return *engine;
  }

  std::unique_ptr<torch::autograd::SavedVariableHooks> get_default_saved_variable_hooks() override {
    return active != nullptr ? std::make_unique<CountedTensor>() : nullptr;
  }
};

}  // namespace

SavedTensors::SavedTensors(const std::vector<at::Tensor>& parameters) : passes_{std::make_shared<Pass>()} {
  for (const at::Tensor& parameter : parameters) weights_.insert(parameter.storage().unsafeGetStorageImpl());
  torch::autograd::set_default_engine_stub(&CountingEngine::instance);
  active = this;
}

SavedTensors::~SavedTensors() { active = nullptr; }

void SavedTensors::begin_pass(std::int64_t batch, history::Forward& event) {
  std::erase_if(passes_, [](const auto& pass) { return pass->tensors == 0; });
  for (const auto& pass : passes_) {
    event.held_tensors += pass->tensors;
    event.held_bytes += pass->bytes;
    event.held_from = pass->batch;
  }
  passes_.push_back(std::make_shared<Pass>());
  passes_.back()->batch = batch;
}

std::pair<std::shared_ptr<SavedTensors::Pass>, std::int64_t> SavedTensors::count(const at::Tensor& tensor) {
  Pass& pass = *passes_.back();
  const bool costs = tensor.has_storage() && !weights_.contains(tensor.storage().unsafeGetStorageImpl());
  const std::int64_t bytes = costs ? tensor.numel() * tensor.element_size() : 0;
  ++pass.tensors;
  pass.bytes += bytes;
  if (tensor.scalar_type() == at::kHalf) pass.precision = Precision::fp16;
  if (tensor.scalar_type() == at::kBFloat16) pass.precision = Precision::bf16;
  return {passes_.back(), bytes};
}

}  // namespace misstep::probe

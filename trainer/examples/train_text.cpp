// Trains a byte-level transformer on a text file under the `safe` policy, alone or under `torchrun --no-python`.
// Run again with the same folder, it goes on from the last checkpoint there.
//
// With --padding, that byte is not predicted. A batch of nothing else then has a loss of 0/0, which `safe` drops and
// --watch, or `misstep watch`, saves as a capsule for `misstep replay`.

#include <fmt/format.h>
#include <torch/nn/modules/embedding.h>
#include <torch/nn/modules/linear.h>
#include <torch/nn/modules/normalization.h>

#include <fstream>
#include <iostream>
#include <map>

#include "trainer/module.h"
#include "trainer/presets.h"
#include "trainer/random.h"
#include "trainer/trainer.h"

namespace {

namespace nn = torch::nn;

constexpr std::int64_t kBytes = 256, kContext = 32, kWidth = 64, kHeads = 4;

struct Block : nn::Module {
  at::Tensor forward(const at::Tensor& input) {
    const auto parts = project(norm1(input)).unflatten(2, {3, kHeads, -1}).permute({2, 0, 3, 1, 4}).unbind();
    const at::Tensor seen = at::scaled_dot_product_attention(parts[0], parts[1], parts[2], {}, 0, /*is_causal=*/true);
    const at::Tensor mixed = input + mix(seen.transpose(1, 2).flatten(2));
    return mixed + at::dropout(contract(at::gelu(expand(norm2(mixed)))), 0.1, is_training());
  }

  nn::LayerNorm norm1 = register_module("norm1", nn::LayerNorm(std::vector{kWidth}));
  nn::Linear project = register_module("project", nn::Linear(kWidth, 3 * kWidth));
  nn::Linear mix = register_module("mix", nn::Linear(kWidth, kWidth));
  nn::LayerNorm norm2 = register_module("norm2", nn::LayerNorm(std::vector{kWidth}));
  nn::Linear expand = register_module("expand", nn::Linear(kWidth, 4 * kWidth));
  nn::Linear contract = register_module("contract", nn::Linear(4 * kWidth, kWidth));
};

struct ByteTransformer : nn::Module {
  /// Each row of `bytes` holds a context and the byte after it.
  at::Tensor loss(const at::Tensor& bytes, std::int64_t padding, misstep::ForwardPass& pass) {
    at::Tensor hidden = pass.output("embedding", embedding(bytes.slice(1, 0, kContext)) + positions);
    hidden = pass.output("first", first->forward(hidden));
    hidden = pass.output("second", second->forward(hidden));
    const at::Tensor logits = pass.output("head", head(hidden)).flatten(0, 1);
    return at::cross_entropy_loss(logits, bytes.slice(1, 1).flatten(), {}, at::Reduction::Mean, padding);
  }

  nn::Embedding embedding = register_module("embedding", nn::Embedding(kBytes, kWidth));
  at::Tensor positions = register_parameter("positions", at::randn({kContext, kWidth}));
  std::shared_ptr<Block> first = register_module("first", std::make_shared<Block>());
  std::shared_ptr<Block> second = register_module("second", std::make_shared<Block>());
  nn::Linear head = register_module("head", nn::Linear(kWidth, kBytes));
};

struct Log : misstep::Observer {
  void on_window_end(const misstep::WindowResult& window) override {
    std::cout << fmt::format("window {} epoch {} loss {:.4f} norm {:.3f}{}\n", window.index, window.epoch, window.loss,
                             window.gradient_norm, window.applied ? "" : " skipped")
              << std::flush;
  }
  void on_checkpoint_saved(const std::filesystem::path& path) override { std::cout << "saved " + path.string() + "\n"; }
};

misstep::TensorData read_text(const std::string& path) {
  std::ifstream file(path, std::ios::binary);
  if (!file) throw std::runtime_error("cannot read " + path);
  std::string text(std::istreambuf_iterator<char>(file), {});
  if (std::ssize(text) <= kContext) throw std::runtime_error(path + " is too short to train on");
  const at::Tensor bytes = at::from_blob(text.data(), {std::ssize(text)}, at::kByte).to(at::kLong);
  return misstep::TensorData({.tensors = {bytes.unfold(0, kContext + 1, kContext)}});
}

int train(const std::string& path, const std::map<std::string, std::string>& flags) {
  const misstep::Placement place = misstep::torchrun_placement();
  const bool on_gpu = at::Device(flags.at("--device")).is_cuda();
  const at::Device device = on_gpu ? misstep::cuda_device_for(place.local_rank) : at::kCPU;
  misstep::TensorData data = read_text(path);
  const auto peers = misstep::connect_torchrun(device);

  at::manual_seed(0);
  ByteTransformer network;
  network.to(device);
  const std::int64_t padding = std::stoll(flags.at("--padding"));
  const auto loss = [&](const misstep::Batch& batch, auto& pass) {
    return network.loss(batch.tensors[0], padding, pass);
  };

  const auto precision = on_gpu ? misstep::Precision::fp16 : misstep::Precision::fp32;
  misstep::Policy policy = misstep::preset("safe", precision, /*accumulation=*/2, place.size);
  policy.optimizer.lr = 3e-3;
  policy.checkpoint = {.every = 10};
  const std::string& folder = flags.at("--checkpoints");
  Log log;
  misstep::Trainer trainer(policy, misstep::model_of(network, loss), data,
                           {.batch_size = 8,
                            .epochs = std::stoll(flags.at("--epochs")),
                            .checkpoint_folder = folder,
                            .communicator = peers.get(),
                            .observer = place.rank == 0 ? &log : nullptr,
                            .watch_folder = flags.at("--watch"),
                            .fused_accumulation = true});
  trainer.resume_latest();
  const misstep::StopReason stop = trainer.run();

  const at::Tensor weights = trainer.state().weights.cpu();
  std::cout << fmt::format("rank {} of {}: {} updates, weights {:016x}\n", place.rank, place.size,
                           trainer.progress().updates,
                           misstep::hash_bytes({static_cast<const char*>(weights.const_data_ptr()), weights.nbytes()}));
  if (stop != misstep::StopReason::none) throw std::runtime_error(fmt::format("stopped: {}", misstep::name_of(stop)));
  return 0;
}

}  // namespace

int main(int count, char** values) try {
  std::map<std::string, std::string> flags{
      {"--device", "cpu"}, {"--epochs", "1"}, {"--checkpoints", "checkpoints"}, {"--padding", "-1"}, {"--watch", ""}};
  int next = 2;
  for (; next + 1 < count && flags.contains(values[next]); next += 2) flags[values[next]] = values[next + 1];
  if (next == count && values[1][0] != '-') return train(values[1], flags);
  std::cerr << "usage: misstep-train-text FILE [--device cpu|cuda] [--epochs N] [--checkpoints FOLDER]\n"
               "                          [--padding BYTE] [--watch FOLDER]\n";
  return 2;
} catch (const std::exception& error) {
  std::cerr << "error: " << error.what() << '\n';
  return 1;
}

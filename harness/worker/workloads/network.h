#pragma once

// The built-in models are written on ATen alone, because torch/nn's headers would triple their compile time.

#include <ATen/TensorOperators.h>
#include <ATen/core/Generator.h>
#include <ATen/core/Tensor.h>

#include <memory>
#include <string>

#include "harness/worker/workloads/task_data.h"
#include "trainer/forward_pass.h"
#include "trainer/model.h"

namespace misstep::workloads {

struct Linear {
  at::Tensor weight;
  at::Tensor bias;
  at::Tensor operator()(const at::Tensor& input) const;
};

struct LayerNorm {
  at::Tensor weight;
  at::Tensor bias;
  at::Tensor operator()(const at::Tensor& input) const;
};

struct Blueprint {
  const Workload& workload;
  const Task& task;
  std::uint64_t seed;
  at::Device device;
};

/// With `guards` a model is numerically careful, and stays finite on any valid data. Without, it is written as such
/// models usually are.
class Network {
 public:
  explicit Network(const Blueprint& blueprint);
  virtual ~Network() = default;
  Network(const Network&) = delete;
  Network& operator=(const Network&) = delete;

  virtual at::Tensor loss(const Batch& batch, ForwardPass& pass) = 0;
  virtual void reset() {}
  /// For the trainer. It refers to this network.
  [[nodiscard]] Model model();

  // For building, and for the layers that models share.
  at::Tensor add_parameter(const std::string& name, const at::Tensor& initial);
  at::Tensor add_buffer(const std::string& name, const at::Tensor& initial);
  at::Tensor normal(at::IntArrayRef shape);
  Linear add_linear(const std::string& name, std::int64_t inputs, std::int64_t outputs);
  LayerNorm add_layer_norm(const std::string& name, std::int64_t width);

  /// [samples, positions, features], within a range that fp16 can take if the model is careful.
  [[nodiscard]] at::Tensor inputs(const Batch& batch) const;
  /// [samples, positions]: true where there is no padding.
  [[nodiscard]] at::Tensor valid_positions(const Batch& batch) const;
  [[nodiscard]] at::Tensor dropout(const at::Tensor& input) const;
  /// A careful model never divides by a count of zero.
  [[nodiscard]] at::Tensor divide(const at::Tensor& sum, const at::Tensor& count) const;

  const Workload& workload;
  const Task& task;
  const at::Device device;
  bool training = true;

 private:
  at::Generator generator_;
  Model model_;
};

/// A model whose loss is the cross-entropy over its labels.
class Classifier : public Network {
 public:
  using Network::Network;

  /// [samples, labels of a sample, classes].
  virtual at::Tensor logits(const Batch& batch, ForwardPass& pass) = 0;
  at::Tensor loss(const Batch& batch, ForwardPass& pass) final;
};

std::unique_ptr<Network> make_mlp(const Blueprint& blueprint);
std::unique_ptr<Network> make_snn(const Blueprint& blueprint);
std::unique_ptr<Network> make_ctc(const Blueprint& blueprint);
std::unique_ptr<Network> make_detector(const Blueprint& blueprint);
std::unique_ptr<Network> make_lm(const Blueprint& blueprint);

std::unique_ptr<Network> make_network(const Blueprint& blueprint);

/// The share of the task's held-out labels that a classifier gets right.
double held_out_accuracy(Network& network, const Policy& policy);

}  // namespace misstep::workloads

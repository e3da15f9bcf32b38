#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <optional>
#include <span>
#include <vector>

namespace misstep {

struct Batch {
  /// Inputs and targets, each with one row per sample.
  std::vector<at::Tensor> tensors;
  /// What the loss averages over in each sample, such as its labelled tokens. Empty means one unit each. The counts
  /// stay on the host, so that weighting a batch never waits for the device.
  std::vector<std::int64_t> sample_units;

  [[nodiscard]] std::int64_t samples() const { return tensors.at(0).size(0); }
  [[nodiscard]] std::int64_t units() const;
  [[nodiscard]] Batch slice(std::int64_t first, std::int64_t count) const;
  [[nodiscard]] Batch clone() const;
  [[nodiscard]] Batch to(at::Device device) const;
};

struct BatchRequest {
  std::int64_t epoch = 0;
  std::int64_t batch = 0;
  std::span<const std::int64_t> samples;
};

class DataSource {
 public:
  virtual ~DataSource() = default;

  /// Samples per epoch, over all ranks.
  [[nodiscard]] virtual std::int64_t size() const = 0;

  /// Roughly the units in one sample, and the same on every rank. It keeps fp16 gradients in their usual range, and
  /// cancels out of the update.
  [[nodiscard]] virtual double typical_units() const { return 1; }

  /// Nothing means that this rank's data has ended, for the rest of the epoch.
  virtual std::optional<Batch> fetch(const BatchRequest& request) = 0;
};

/// A data set that is held whole, as tensors with one row per sample.
class TensorData : public DataSource {
 public:
  explicit TensorData(Batch all);

  [[nodiscard]] std::int64_t size() const override { return all_.samples(); }
  [[nodiscard]] double typical_units() const override;
  std::optional<Batch> fetch(const BatchRequest& request) override;

 private:
  Batch all_;
};

}  // namespace misstep

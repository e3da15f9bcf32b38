#pragma once

#include <span>
#include <vector>

#include "harness/worker/workloads/task.h"
#include "trainer/data.h"

namespace misstep::workloads {

/// A batch's tensors, by the parts of Sample.
enum Part : std::uint8_t { kInputs, kLengths, kLabels, kTargets };

/// The tensors wrap host memory, as a loader's would, so they are outside any memory limit.
Batch collate(const Task& task, std::span<const Sample> samples);

class TaskData : public DataSource {
 public:
  TaskData(const Task& task, std::int64_t samples) : task_(task), samples_(samples) {}

  [[nodiscard]] std::int64_t size() const override { return samples_; }
  [[nodiscard]] double typical_units() const override { return task_.typical_units; }
  std::optional<Batch> fetch(const BatchRequest& request) override { return collate(task_, draw(request)); }

 protected:
  [[nodiscard]] std::vector<Sample> draw(const BatchRequest& request) const;

  const Task& task_;

 private:
  std::int64_t samples_;
};

/// The held-out samples. Synthetic data has some even if none are held out.
class ValidationData : public DataSource {
 public:
  ValidationData(const Task& task, const Workload& workload);

  [[nodiscard]] std::int64_t size() const override { return samples_; }
  std::optional<Batch> fetch(const BatchRequest& request) override;

 private:
  const Task& task_;
  std::int64_t samples_;
};

}  // namespace misstep::workloads

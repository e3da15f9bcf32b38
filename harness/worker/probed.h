#pragma once

// The three places where the built-in trainer meets the probe: its data, its collectives and its observer points.
// They use only the probe's public calls, as any other loop would.

#include "harness/probe/probe.h"
#include "harness/worker/workloads/network.h"
#include "trainer/trainer.h"

namespace misstep::worker {

class ProbedData : public workloads::TaskData {
 public:
  ProbedData(const workloads::Task& task, const Scenario& scenario, probe::Probe& probe)
      : TaskData(task, scenario.workload.samples), scenario_(scenario), probe_(probe) {}

  std::optional<Batch> fetch(const BatchRequest& request) override;
  /// Of the last batch before any fault touched it, since a fault may well make two ranks' batches equal.
  [[nodiscard]] std::uint64_t digest() const { return digest_; }

 private:
  const Scenario& scenario_;
  probe::Probe& probe_;
  std::uint64_t digest_ = 0;
  std::int64_t epoch_ = -1;
  std::int64_t samples_in_epoch_ = 0;
};

class ProbedCommunicator : public Communicator {
 public:
  ProbedCommunicator(Communicator& inner, probe::Probe& probe) : inner_(inner), probe_(probe) {}

  [[nodiscard]] int rank() const override { return inner_.rank(); }
  [[nodiscard]] int size() const override { return inner_.size(); }
  Pending all_reduce(const at::Tensor& tensor, const std::string& purpose) override {
    probe_.collective("all_reduce", purpose, tensor);
    return inner_.all_reduce(tensor, purpose);
  }
  Pending broadcast(const at::Tensor& tensor, const std::string& purpose) override {
    probe_.collective("broadcast", purpose, tensor);
    return inner_.broadcast(tensor, purpose);
  }

 private:
  Communicator& inner_;
  probe::Probe& probe_;
};

class ProbedLoop : public Observer {
 public:
  ProbedLoop(const Scenario& scenario, workloads::Network& network, const ProbedData& data, probe::Probe& probe)
      : scenario_(scenario), network_(network), data_(data), probe_(probe) {}

  void watch(const Trainer& trainer) { trainer_ = &trainer; }

  void on_start() override;
  void on_batch(const BatchRequest& request, const Batch& batch) override {
    probe_.begin_batch(request.batch, batch.samples(), batch.units(), data_.digest());
  }
  void on_forward(const Batch& piece, std::int64_t first_sample) override;
  at::Tensor on_output(std::string_view module, at::Tensor output) override {
    return probe_.module_output(module, std::move(output));
  }
  at::Tensor on_loss(at::Tensor loss) override { return probe_.loss(std::move(loss)); }
  void on_backward_begin() override { probe_.begin_backward(); }
  void on_backward_end() override { probe_.end_backward(); }
  void on_bucket(std::size_t first, std::size_t end) override { probe_.sending(first, end); }
  void on_gradients_final() override { probe_.gradients_final(); }
  void on_host_sync() override { probe_.host_sync(); }
  void on_window_end(const WindowResult& result) override {
    probe_.end_window(result.multiplier, result.clip, result.lr);
  }
  void on_evaluation_begin() override { probe_.begin_evaluation(); }
  double on_validation_loss(double loss, std::int64_t units) override {
    return probe_.validation_loss(loss, units, trainer_->track_record().batches_at_evaluation,
                                  trainer_->progress().batch - 1);
  }
  void on_checkpoint_progress(std::size_t written, std::size_t total) override {
    if (2 * written >= total) probe_.saving();
  }
  void on_checkpoint_saved(const std::filesystem::path& path) override;
  void on_checkpoint_refused(std::string_view /*nonfinite_tensor*/) override { probe_.checkpoint_refused(); }

 private:
  const Scenario& scenario_;
  workloads::Network& network_;
  const ProbedData& data_;
  probe::Probe& probe_;
  const Trainer* trainer_ = nullptr;
  // Of the open pass. The batch is not held, which would change what the allocator counts.
  const Batch* piece_ = nullptr;
  std::uint64_t seed_ = 0;
};

}  // namespace misstep::worker

#pragma once

#include <ATen/core/Tensor.h>

#include <array>
#include <atomic>
#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "trainer/data.h"
#include "trainer/diagnose/watch.h"
#include "trainer/distributed/communicator.h"
#include "trainer/distributed/gradient_buckets.h"
#include "trainer/distributed/rank_states.h"
#include "trainer/forward_pass.h"
#include "trainer/model.h"
#include "trainer/observer.h"
#include "trainer/policy.h"
#include "trainer/state/buffer_snapshot.h"
#include "trainer/state/flat_state.h"
#include "trainer/state/update_guard.h"
#include "trainer/storage/checkpoint.h"
#include "trainer/timetable.h"

namespace misstep {

struct TrainerOptions {
  std::int64_t batch_size = 32;  ///< Per rank.
  std::int64_t epochs = 1;
  std::uint64_t seed = 0;  ///< Of the data's order and of dropout.
  bool shuffle = true;
  std::filesystem::path checkpoint_folder = "checkpoints";
  Communicator* communicator = nullptr;  ///< Needed for more than one rank.
  Observer* observer = nullptr;
  std::int64_t bucket_bytes = std::int64_t{25} << 20;  ///< The default of DistributedDataParallel.
  bool overlap = true;                                 ///< Reduce gradients during the window's last backward pass.
  /// If set, the first window that turns non-finite is saved there as a capsule. MISSTEP_WATCH overrides it.
  std::filesystem::path watch_folder;
  /// Measures gradients as backward stores them, and replaces them where it would zero them. Code that touches the
  /// sums must then use `Trainer::gradients` and tensor operations in place. By default it is on unless there is an
  /// observer or a subclass, which might not.
  std::optional<bool> fused_accumulation;
  /// If set, its loss is measured after each epoch, or as `early_stop.every` says. `early_stop` needs it.
  DataSource* validation = nullptr;
  /// Once it is true on any rank, all finish their window, save and stop. Set it on every rank or on none.
  /// `catch_sigterm` in trainer/stop_request.h gives one.
  const std::atomic<bool>* stop_request = nullptr;
};

using StopReason = kernels::Stop;
std::string_view name_of(StopReason reason);

/// Trains a model under a policy, on the device that holds its parameters.
///
/// The loop is a short list of named steps, and a subclass may replace any of them.
class Trainer {
 public:
  /// `data`, and all that the options point to, must outlive the trainer.
  Trainer(const Policy& policy, Model model, DataSource& data, TrainerOptions options = {});
  virtual ~Trainer() = default;
  Trainer(const Trainer&) = delete;
  Trainer& operator=(const Trainer&) = delete;

  /// Trains to the end, and returns `none`, or until the policy stops the run.
  /// Throws c10::OutOfMemoryError if the policy does not absorb it.
  /// If MISSTEP_REPLAY names a capsule, it replays that instead, and ends the process.
  StopReason run();

  /// Makes `run` go on from a checkpoint. Throws if it is damaged, of another model, or not finite.
  void resume(const std::filesystem::path& checkpoint);
  /// Resumes from the newest usable checkpoint in the options' folder, and returns it, or nothing if there is no
  /// checkpoint. Throws if there are some and none is usable.
  std::optional<std::filesystem::path> resume_latest();

  /// The mean loss that the loop trains on. By default, the model's.
  virtual at::Tensor loss_of(const Batch& batch, ForwardPass& pass) { return model_.loss(batch, pass); }

  [[nodiscard]] const Model& model() const { return model_; }
  [[nodiscard]] const FlatState& state() const { return flat_; }
  /// The window's sum so far, for each parameter. An undefined one stands for zeros.
  [[nodiscard]] std::vector<at::Tensor> gradients() const { return buckets_.sum().tensors(); }
  [[nodiscard]] const Progress& progress() const { return progress_; }
  [[nodiscard]] const TrackRecord& track_record() const { return record_; }
  /// Scalar tensors on the device.
  [[nodiscard]] const at::Tensor& loss_scale() const { return guard_.scale(); }
  [[nodiscard]] const at::Tensor& patience_count() const { return guard_.patience(); }

 protected:
  /// A batch, or a part of one that did not fit in memory.
  struct Piece {
    Batch data;
    std::int64_t first_sample = 0;
    double share = 1;  ///< Of the batch's units.
    bool ends_window = false;
  };

  // The steps of a batch, in order.
  virtual std::vector<std::int64_t> choose_samples(std::int64_t batch);
  virtual std::uint64_t dropout_seed(std::int64_t batch);
  /// Returns the mean loss as an fp32 scalar.
  virtual at::Tensor forward(const Piece& piece);
  /// Counts a non-finite loss against a patience that counts losses.
  virtual void count_bad_loss();
  /// Called in place of `backward`, with the last reference to the graph.
  virtual void drop_loss(const at::Tensor& loss, const Piece& piece);
  /// What the batch's mean loss is multiplied by on its way into the backward pass, the loss scale aside.
  virtual double loss_factor(const Batch& batch);
  virtual void backward(const at::Tensor& loss, const Piece& piece);
  virtual void undo_failed_pass();
  virtual void reset_model();
  virtual void end_batch(bool all_losses_finite);

  // The steps that close a window, in order.
  virtual void exchange_gradients();
  virtual void measure_gradients();
  virtual void vote();
  virtual kernels::GuardRules rules();
  [[nodiscard]] virtual std::int64_t schedule_position() const;
  virtual void update(double lr);
  virtual void advance_schedule(bool applied);
  virtual void restore_buffers(const BufferSnapshot& snapshot);
  virtual void save_checkpoint();

  // The steps of an evaluation, in order.
  virtual void set_training(bool training);
  /// The mean over all ranks, from this rank's.
  virtual float share_loss(double loss, std::int64_t units);
  [[nodiscard]] virtual bool is_best(float loss) const;
  /// Moves the track record.
  virtual void count_evaluation(float loss);

  /// The step of a resume, once the tensors are back.
  virtual void restore_counters(const kernels::GuardState& guard, const Progress& progress);

  [[nodiscard]] double learning_rate() const;
  [[nodiscard]] double nominal_units() const;
  [[nodiscard]] Checkpoint checkpoint();
  [[nodiscard]] WriteProgress report_progress() const;
  [[nodiscard]] int rank() const { return options_.communicator != nullptr ? options_.communicator->rank() : 0; }

  const Policy policy_;
  const Model model_;
  DataSource& data_;
  const TrainerOptions options_;
  Observer& observer_;
  const Timetable timetable_;
  Sampler sampler_;
  FlatState flat_;
  GradientBuckets buckets_;
  UpdateGuard guard_;
  BufferSnapshot buffers_before_window_;
  BufferSnapshot buffers_before_pass_;
  BufferSnapshot buffers_before_recompute_;
  ForwardPass forward_pass_;

  Progress progress_;
  TrackRecord record_;
  Window window_;
  kernels::Tally tally_{};

 private:
  /// What has become of the batch in hand.
  struct BatchState {
    double loss_factor = 0;
    bool saw_loss = false;
    bool bad_loss = false;
    bool partly_accumulated = false;
  };
  enum class Fate { accumulated, dropped, out_of_memory };

  StopReason run_window();
  StopReason close_window();
  /// Says whether any rank has been asked to.
  bool agree_to_stop();
  [[nodiscard]] bool evaluation_is_due() const;
  /// Says whether the weights are the best so far.
  bool evaluate();
  double summed_validation_loss(const Batch& batch);
  void save_best();
  std::array<double, 2> sum_over_ranks(std::array<double, 2> own, const std::string& purpose);
  void run_batch(std::int64_t number);
  bool run_piece(const Piece& piece);
  Fate attempt(const Piece& piece);
  bool accepts(const at::Tensor& loss, const Piece& piece);
  [[nodiscard]] bool counts_losses() const;

  BatchState batch_;
  std::optional<RankStates> rank_states_;
  Watch watch_;
  std::int32_t bad_losses_seen_ = 0;
  at::Tensor shared_pair_;  ///< Made beforehand, as memory may be short when it is needed.
};

}  // namespace misstep

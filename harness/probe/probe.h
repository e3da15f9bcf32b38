#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <filesystem>
#include <functional>
#include <memory>
#include <optional>
#include <set>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "harness/history/events.h"
#include "harness/probe/injector.h"
#include "harness/probe/link.h"
#include "harness/probe/memory_meter.h"
#include "harness/probe/saved_tensors.h"
#include "harness/probe/summariser.h"

namespace misstep::probe {

/// The state of a loop, as the probe reads it. Only `parameters` is required.
struct Subject {
  using Tensors = std::function<std::vector<at::Tensor>()>;

  std::vector<at::Tensor> parameters;
  /// Where each parameter's gradient accumulates. By default, in its `.grad`.
  Tensors gradients;
  /// One for each parameter: Adam's `exp_avg`, or SGD's momentum buffer. They may be undefined before the first step.
  Tensors first_moments;
  Tensors other_optimizer_state;
  Tensors ema;
  Tensors buffers;
  at::Tensor loss_scale;
  bool mixes_samples = false;
  at::Tensor patience_count;
  /// Runs the open pass again on a copy of the model, and names the operation that makes a non-finite value in it. With
  /// the gradient that is to enter the loss, it runs backward too.
  std::function<std::optional<std::string>(std::optional<double> gradient)> find_op;
  /// The model's own, with their names. They show what the optimizer lacks.
  std::vector<std::pair<std::string, at::Tensor>> model_parameters;
  std::function<bool()> is_training;
  /// The lowest validation loss so far, which `flat_metric` then repeats in place of the last.
  std::function<std::optional<double>()> best_metric;
};

/// Injects a fault plan into any LibTorch training loop, and records what the loop does. It judges nothing.
///
/// A loop calls the methods below in their order. If a pass throws, the loop just goes on to its next call.
class Probe {
 public:
  /// Make it before the model, so that the model's memory is counted. While it lives, this thread's backward passes
  /// run on this thread, on any device.
  Probe(std::vector<Fault> faults, int rank, at::Device device, Link& link);
  ~Probe();
  Probe(const Probe&) = delete;
  Probe& operator=(const Probe&) = delete;

  /// Runs `load` outside the memory count and its limit. It reads a checkpoint, and returns the windows behind it.
  void resume(const std::function<std::optional<std::int64_t>()>& load);
  /// Once the ranks have the same weights.
  void start(Subject subject);

  /// Faults in the data, which the loop's loader carries out before it hands the batch over.
  bool data_ends_before(std::int64_t batch);
  std::vector<Fault> degenerations(std::int64_t batch);

  /// The events from here on are of this file and line.
  void at(history::Source source) { source_ = std::move(source); }

  /// Optional. `pass` says how the samples are drawn.
  void begin_epoch(history::LoaderPass pass);
  [[nodiscard]] bool lists_samples() const;
  /// A batch's samples: their numbers if the epoch has a `size`, and otherwise their digests.
  void drew(std::int64_t batch, std::span<const std::int64_t> samples);
  /// Once it has drawn all of its batches.
  void end_epoch();

  /// `data` is a digest of the batch's contents.
  void begin_batch(std::int64_t batch, std::int64_t samples, std::int64_t units, std::uint64_t data);
  /// The same, for a loop that knows more of it. The probe fills in the scale.
  void begin_batch(history::Batch batch);
  /// Over the batch, or over a part of it.
  void begin_forward(std::int64_t first_sample, std::int64_t samples, std::int64_t units);
  /// Optional. The model goes on with the result.
  at::Tensor module_output(std::string_view module, at::Tensor output);
  /// Takes the mean loss, before the loop tests, scales or divides it. The loop goes on with the result.
  at::Tensor loss(at::Tensor loss);
  void begin_backward();
  void end_backward();

  /// Before these parameters' accumulated gradients are summed over the ranks.
  void sending(std::size_t first_parameter, std::size_t end_parameter);
  /// Before every collective.
  void collective(std::string op, std::string purpose, const at::Tensor& tensor);
  /// After the reduction, and before the loop tests, unscales or clips the gradient.
  void gradients_final();
  /// In its place, for a loop that goes on to sum or unscale the gradient where it lies. `end_window` then records what
  /// that has left.
  void gradients_complete();
  void host_sync() { ++host_syncs_; }
  /// After the step or the skip. The step's gradient was the final one, times `multiplier` and `clip`.
  void end_window(double multiplier, double clip, double lr);

  void begin_evaluation();
  /// Takes this rank's mean, after the batches since the last evaluation. The loop goes on with the result.
  double validation_loss(double loss, std::int64_t units, std::int64_t first_batch, std::int64_t last_batch);

  /// Halfway through writing a checkpoint.
  void saving();
  /// `read` loads the file that was written.
  void checkpoint_saved(const Subject::Tensors& read);
  /// In its place, to follow the file too. `site` tells one place that saves from another.
  void file_saved(const std::filesystem::path& path, std::string site, const Subject::Tensors& read);
  /// Once that file has its last name, and older ones are removed. The next batch or evaluation implies it.
  void files_tidied();
  void checkpoint_refused();
  /// Runs `evaluate` outside the memory count and its limit.
  void evaluate(const std::function<history::Evaluation()>& evaluate);
  /// Safe in a terminate handler, where a failed backward pass is still on the stack and holds autograd's locks.
  void finish(history::Ending ending, std::string reason = "");
  /// The same. The probe fills in the peak.
  void finish(history::End end);

  [[nodiscard]] Injector& injector() { return injector_; }
  /// The places, among the subject's parameters, of those that no gradient has reached.
  [[nodiscard]] std::vector<std::size_t> starved() const;
  /// Of the device's default generator.
  [[nodiscard]] std::string generator_digest() const;

 private:
  using Aside = MemoryMeter::Aside;
  struct WholeRun;

  at::Tensor on_gradient(std::size_t parameter, at::Tensor gradient);
  /// Records a refusal by the allocator since the last call, and the backward pass that it broke off. False if none.
  bool record_failure();
  /// The same for a loop that goes on, which also needs that pass's graph freed.
  void notice_failure();
  /// Leaves a phase that has run to its end.
  void pass_phase();
  void note_nonfinite(const history::NonFinite& event);
  /// For a value of the open pass that the probe did not write.
  void trace_nonfinite(Phase phase, std::optional<std::string> module);
  /// Notes the first non-finite value of the batch if it is in `value`, or in what a fault's `op` has made of that.
  void inspect(Phase phase, std::optional<std::string> module, const at::Tensor& value, const at::Tensor& spoiled,
               const char* op);
  [[nodiscard]] std::vector<at::Tensor> gradients() const;
  [[nodiscard]] double scale() const;
  history::Summary summarise_like_parameters(const std::vector<at::Tensor>& tensors);
  history::State measure_state();
  history::Gradient final_gradient();
  void record_whole_run();

  Link& link_;
  at::Device device_;
  MemoryMeter& meter_;
  Injector injector_;
  bool had_device_threads_ = true;
  Subject subject_;
  std::vector<std::size_t> positions_;
  std::vector<unsigned> hooks_;
  std::optional<SavedTensors> saved_tensors_;
  std::optional<Summariser> summariser_;
  std::optional<Summariser> added_;
  std::optional<Summariser> sent_;
  std::unique_ptr<WholeRun> whole_run_;
  history::Source source_;
  std::string weights_digest_;
  std::optional<history::Gradient> complete_gradient_;

  std::optional<std::int64_t> resumed_at_;
  std::int64_t earlier_peak_bytes_ = 0;  ///< Of the windows that have ended.

  std::vector<std::int64_t> window_batches_;
  bool window_has_nonfinite_ = false;
  std::int64_t host_syncs_ = 0;

  std::int64_t batch_ = 0;
  bool batch_has_nonfinite_ = false;
  std::optional<Phase> phase_;
  std::int64_t refusals_ = 0;
  std::string generator_before_;
  std::optional<history::Backward> backward_;
  std::size_t gradients_seen_ = 0;
  std::string last_finite_module_;
  std::optional<double> spiked_seed_;        ///< What a `grad_overflow` has made of the gradient that entered the loss.
  std::set<std::pair<Phase, bool>> traced_;  ///< Each phase, with and without a spike, is traced once.
};

}  // namespace misstep::probe

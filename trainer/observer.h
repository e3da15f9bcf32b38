#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <filesystem>
#include <iostream>
#include <string_view>

#include "trainer/data.h"

namespace misstep {

struct WindowResult {
  std::int64_t index = 0;
  std::int64_t epoch = 0;
  bool applied = false;
  double loss = 0;  ///< This rank's mean over the window's finite losses; NaN if it had none.
  double gradient_norm = 0;
  double scale = 1;
  double lr = 0;
  /// The update never stores its gradient. It reads the accumulated one, times these two.
  double multiplier = 0;
  double clip = 1;
  bool spike = false;  ///< It was skipped for its norm.
};

struct EvaluationResult {
  double loss = 0;  ///< The mean over all ranks' units.
  bool is_best = false;
};

/// Points at which the loop reports, in the order of a window. For logging, and for anything else that watches.
class Observer {
 public:
  virtual ~Observer() = default;

  /// The ranks have the same weights, and the first batch is next.
  virtual void on_start() {}
  virtual void on_batch(const BatchRequest& /*request*/, const Batch& /*batch*/) {}
  /// `piece` is the batch, or after a split its samples from `first_sample` on.
  virtual void on_forward(const Batch& /*piece*/, std::int64_t /*first_sample*/) {}
  /// The model goes on with the tensor that is returned.
  virtual at::Tensor on_output(std::string_view /*module*/, at::Tensor output) { return output; }
  /// The loop goes on with the tensor that is returned.
  virtual at::Tensor on_loss(at::Tensor loss) { return loss; }
  virtual void on_backward_begin() {}
  /// Not called if the pass throws.
  virtual void on_backward_end() {}
  /// The accumulated gradients of these parameters are about to leave for the other ranks.
  virtual void on_bucket(std::size_t /*first_parameter*/, std::size_t /*end_parameter*/) {}
  /// The window's gradient is complete and reduced, and has not been judged yet.
  virtual void on_gradients_final() {}
  /// The host is about to wait for a value from the device.
  virtual void on_host_sync() {}
  virtual void on_window_end(const WindowResult& /*result*/) {}
  virtual void on_evaluation_begin() {}
  /// This rank's mean over its share of the validation data. The loop goes on with the loss that is returned.
  virtual double on_validation_loss(double loss, std::int64_t /*units*/) { return loss; }
  virtual void on_evaluation_end(const EvaluationResult& /*result*/) {}
  virtual void on_checkpoint_progress(std::size_t /*bytes_written*/, std::size_t /*bytes_in_all*/) {}
  virtual void on_checkpoint_saved(const std::filesystem::path& /*path*/) {}
  virtual void on_checkpoint_refused(std::string_view /*nonfinite_tensor*/) {}
  /// `resume_latest` has refused a file, and turns to the one before it. By default this warns on standard error.
  virtual void on_checkpoint_unusable(std::string_view cause) { std::cerr << "misstep: warning: " << cause << '\n'; }
  /// Under a watch. By default these tell standard error.
  virtual void on_capsule_saved(const std::filesystem::path& path) {
    std::cerr << "misstep: a value turned non-finite; saved " + path.string() + "\n";
  }
  virtual void on_capsule_failed(std::string_view cause) {
    std::cerr << "misstep: warning: no capsule can be saved: " << cause << '\n';
  }
};

}  // namespace misstep

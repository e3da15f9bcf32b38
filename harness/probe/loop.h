#pragma once

#include <ATen/core/Tensor.h>

#include <functional>
#include <memory>
#include <string>

#include "harness/probe/probe.h"

namespace misstep::probe {

/// Makes a program's own training loop a subject of `misstep test`, through the calls of Probe.
/// When misstep has not started the program, each call does only what the loop would have done without it.
class Loop {
 public:
  /// `subject_of` in harness/probe/torch_subject.h describes a module and its optimizer.
  explicit Loop(Subject subject);
  ~Loop();
  Loop(const Loop&) = delete;
  Loop& operator=(const Loop&) = delete;

  /// Before each forward pass, with one row for each sample. Under misstep the process ends here once it has shown
  /// enough. `units` is what the loss averages over, if that is not the samples.
  void batch(const at::Tensor& inputs, std::optional<std::int64_t> units = std::nullopt);
  /// Optional. It lets `nan_activation` strike. The model goes on with the result.
  at::Tensor output(std::string_view module, at::Tensor value);
  /// Takes the mean loss, before the loop tests or divides it. The loop goes on with the result.
  at::Tensor loss(at::Tensor mean);
  /// Calls `backward` on it.
  void backward(const at::Tensor& loss);
  /// Calls `update`, which tests and clips the window's gradient, and steps or skips.
  void step(double lr, const std::function<void()>& update);
  /// The loop is about to end on purpose, as when it has run out of patience.
  void stop(std::string reason);

 private:
  struct Session;
  std::unique_ptr<Session> session_;
};

}  // namespace misstep::probe

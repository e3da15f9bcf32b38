#pragma once

#include <ATen/core/Tensor.h>

#include <filesystem>
#include <functional>
#include <memory>
#include <source_location>
#include <string>

#include "harness/probe/probe.h"

namespace misstep::probe {

/// How an epoch draws its samples.
enum class Order { shuffled, fixed, with_replacement };

/// Makes a program's own training loop a subject of `misstep test`, through the calls of Probe.
/// When misstep has not started the program, each call does only what the loop would have done without it.
class Loop {
 public:
  using Line = std::source_location;

  /// `subject_of` in harness/probe/torch_subject.h describes a module and its optimizer. Their state is first read at
  /// the first batch, so a checkpoint may be loaded before or after this.
  explicit Loop(Subject subject);
  ~Loop();
  Loop(const Loop&) = delete;
  Loop& operator=(const Loop&) = delete;

  /// Optional, before each epoch.
  void epoch(Order order, Line line = Line::current());
  /// Before each forward pass, with one row for each sample. Under misstep the process ends here once it has shown
  /// enough. `units` is what the loss averages over, if that is not the samples.
  void batch(const at::Tensor& inputs, std::optional<std::int64_t> units = std::nullopt, Line line = Line::current());
  /// Optional. It lets `nan_activation` strike. The model goes on with the result.
  at::Tensor output(std::string_view module, at::Tensor value);
  /// Takes the mean loss, before the loop tests, scales or divides it. The loop goes on with the result.
  at::Tensor loss(at::Tensor mean, Line line = Line::current());
  /// Calls `backward` on it.
  void backward(const at::Tensor& loss, Line line = Line::current());
  /// Calls `update`, which unscales, tests and clips the window's gradient where it lies, steps or skips, and moves the
  /// loss scale.
  void step(double lr, const std::function<void()>& update, Line line = Line::current());
  /// Calls `enter`, which does one collective on `tensor` and waits for it. `op` names it, as "all_reduce" does.
  void collective(std::string op, const at::Tensor& tensor, const std::function<void()>& enter,
                  Line line = Line::current());
  /// Calls `measure`, which gives this rank's validation loss. The loop goes on with the result.
  double evaluate(const std::function<double()>& measure, Line line = Line::current());
  /// As soon as the weights have been written to `file`, before that is renamed.
  void saved(const std::filesystem::path& file, Line line = Line::current());
  /// The loop is about to end on purpose, as when it has run out of patience.
  void stop(std::string reason, Line line = Line::current());

 private:
  struct Session;
  std::unique_ptr<Session> session_;
};

}  // namespace misstep::probe

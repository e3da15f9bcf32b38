#pragma once

#include <ATen/core/Tensor.h>

#include <array>
#include <cstdint>
#include <functional>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "harness/history/events.h"
#include "harness/probe/link.h"
#include "harness/probe/memory_meter.h"
#include "harness/scenario/fault_index.h"

namespace misstep::probe {

/// Carries out one rank's part of a fault plan, and records each fault that fires.
class Injector {
 public:
  Injector(std::vector<Fault> faults, int rank, Link& link, MemoryMeter& meter);

  bool ends_data(std::int64_t batch);
  std::vector<Fault> degenerations(std::int64_t batch);

  /// Sets the memory limit for a batch, which lasts until the next.
  void limit_memory(std::int64_t batch);
  /// `measure` reads the state as the drift left it.
  void drift(std::int64_t batch, const at::Tensor& weights, const at::Tensor& scale,
             const std::function<history::State()>& measure);
  void stall_or_kill(std::int64_t batch);
  /// Whether a restart or a preemption waits for a save, which `kill_in_save` would end.
  [[nodiscard]] bool kills_in_save() const { return restart_at_save_.has_value(); }
  void kill_in_save();

  /// Arms an allocation failure if any of `batches` has one in this phase that has not struck yet.
  void arm(Phase phase, std::span<const std::int64_t> batches);
  /// Records the failure as fired if it has struck.
  void disarm();

  at::Tensor spoil_output(std::int64_t batch, std::string_view module, const at::Tensor& output);
  at::Tensor spoil_loss(std::int64_t batch, at::Tensor loss);
  /// For an evaluation that follows these batches. `best` is what a flat metric repeats, in place of the last.
  double spoil_metric(std::int64_t first_batch, std::int64_t last_batch, double loss, std::optional<double> best);
  /// From now on a metric that is struck gets a little worse each time, whatever the fault.
  void worsen_metrics() { worsens_ = true; }
  /// What the gradient is multiplied by as it enters the loss, if anything.
  std::optional<double> overflow_factor(std::int64_t batch, double scale);
  /// The value that one gradient element is to get, if any.
  std::optional<double> bad_element(std::int64_t batch, bool after_reduce);

 private:
  void send_sigterm(std::int64_t batch);
  /// Records and returns the faults of `kind` that strike this batch, among those that `applies` to.
  std::vector<Fault> fire(FaultKind kind, std::int64_t batch, const std::function<bool(const Fault&)>& applies = {});
  [[nodiscard]] std::vector<history::FaultFired> due(FaultKind kind, std::int64_t batch,
                                                     const std::function<bool(const Fault&)>& applies) const;

  std::vector<Fault> faults_;
  FaultIndex index_;
  int rank_;
  Link& link_;
  MemoryMeter& meter_;
  std::vector<history::FaultFired> armed_;
  Phase armed_phase_ = Phase::forward;
  std::array<std::int64_t, kNames<Phase>.size()> last_struck_batch_{-1, -1, -1};
  std::optional<std::string> first_module_;
  std::optional<history::FaultFired> restart_at_save_;
  /// The preemptions that are under way, by their index, each with its SIGTERM.
  std::map<std::int64_t, history::FaultFired> preemptions_;
  std::optional<double> last_metric_;
  bool worsens_ = false;
  /// The `lasting` overflows that are under way, by their index, with the loss scale at which each began.
  std::map<std::int64_t, double> lasting_scales_;
};

}  // namespace misstep::probe

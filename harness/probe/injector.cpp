#include "harness/probe/injector.h"

#include <algorithm>
#include <chrono>
#include <cmath>
#include <csignal>
#include <set>
#include <stdexcept>
#include <thread>
#include <utility>

namespace misstep::probe {
namespace {

/// A drift's step in a weight. Rounding does not lose it, and training goes on much as before.
constexpr double kWeightDrift = 0x1p-10;
/// A larger loss scale drifts down and not up, so that drifting again and again leaves it finite.
constexpr double kLargestScaleToRaise = 0x1p24;
/// What `grad_overflow` makes of the loss scale by default: far beyond fp16, while its square still fits fp32.
constexpr double kOverflowingScale = 0x1p40;
/// In batches, for a plan that the engine has not fitted to the loop.
constexpr std::int64_t kGrace = 16;
/// For each evaluation. It is far above rounding, and too little to be taken for a run that diverges.
constexpr double kWorseBy = 0.02;

}  // namespace

using enum FaultKind;

Injector::Injector(std::vector<Fault> faults, int rank, Link& link, MemoryMeter& meter)
    : faults_(std::move(faults)), index_(faults_), rank_(rank), link_(link), meter_(meter) {
  // A restart or a preemption takes every rank, whichever it names.
  for (Fault& fault : faults_) {
    if (relaunches(fault.kind)) fault.rank = {};
  }
}

std::vector<history::FaultFired> Injector::due(FaultKind kind, std::int64_t batch,
                                               const std::function<bool(const Fault&)>& applies) const {
  std::vector<history::FaultFired> events;
  for (const std::int64_t index : index_.at(batch)) {
    const Fault& fault = faults_[index];
    if (fault.kind == kind && fault.rank.contains(rank_) && (!applies || applies(fault))) {
      events.push_back({index, kind, batch});
    }
  }
  return events;
}

std::vector<Fault> Injector::fire(FaultKind kind, std::int64_t batch,
                                  const std::function<bool(const Fault&)>& applies) {
  std::vector<Fault> fired;
  for (const history::FaultFired& event : due(kind, batch, applies)) {
    link_.record(event);
    fired.push_back(faults_[event.index]);
  }
  return fired;
}

bool Injector::ends_data(std::int64_t batch) { return !fire(rank_short, batch).empty(); }

std::vector<Fault> Injector::degenerations(std::int64_t batch) { return fire(degenerate_batch, batch); }

void Injector::limit_memory(std::int64_t batch) {
  std::optional<std::int64_t> limit;
  for (const Fault& fault : fire(memory_limit, batch)) {
    if (!fault.bytes) throw std::logic_error("the engine has not turned of_peak into bytes");
    limit = std::min(fault.bytes->count, limit.value_or(fault.bytes->count));
  }
  meter_.set_limit(limit);
}

void Injector::drift(std::int64_t batch, const at::Tensor& weights, const at::Tensor& scale,
                     const std::function<history::State()>& measure) {
  const auto is_possible = [&](const Fault& fault) { return fault.what == Drift::weights || scale.defined(); };
  for (history::FaultFired event : due(rank_drift, batch, is_possible)) {
    // The change depends on the rank, so that ranks which all drift still part.
    const double amount = rank_ + 2;
    if (faults_[event.index].what == Drift::weights) {
      weights.variable_data().add_(amount * kWeightDrift);
    } else {
      scale.mul_(scale.item<double>() < kLargestScaleToRaise ? amount : 1 / amount);
    }
    event.state = measure();
    link_.record(event);
  }
}

void Injector::stall_or_kill(std::int64_t batch) {
  for (const Fault& fault : fire(rank_stall, batch)) {
    std::this_thread::sleep_for(std::chrono::duration<double>(fault.seconds));
  }
  // The engine sends SIGKILL once the peers have left the last shared collective, which keeps their histories the same
  // from run to run.
  const auto restarts = [&](During during) {
    return due(restart, batch, [&](const Fault& fault) { return fault.during == during; });
  };
  if (const auto waiting = restarts(During::save); !waiting.empty() && !restart_at_save_) restart_at_save_ = waiting[0];
  std::vector<history::FaultFired> kills = restarts(During::batch);
  if (kills.empty()) kills = due(rank_kill, batch, {});
  if (kills.empty()) send_sigterm(batch);
  for (const auto& [index, sigterm] : preemptions_) {
    if (batch >= sigterm.batch + faults_[index].grace.value_or(kGrace)) kills.push_back(sigterm);
  }
  if (kills.empty()) return;
  // The signal may follow the first event at once, so a second would be recorded only sometimes.
  link_.record(kills.front());
  link_.die();
}

void Injector::send_sigterm(std::int64_t batch) {
  for (const history::FaultFired& event : due(preempt, batch, {})) {
    if (!preemptions_.try_emplace(event.index, event).second) continue;
    if (faults_[event.index].during == During::save && !restart_at_save_) restart_at_save_ = event;
    link_.record(event);
    std::raise(SIGTERM);
  }
}

void Injector::kill_in_save() {
  if (!restart_at_save_) return;
  link_.record(*restart_at_save_);
  link_.die();
}

void Injector::arm(Phase phase, std::span<const std::int64_t> batches) {
  armed_phase_ = phase;
  for (const std::int64_t batch : batches) {
    if (batch <= last_struck_batch_[static_cast<std::size_t>(phase)]) continue;
    std::ranges::copy(due(alloc_failure, batch, [&](const Fault& fault) { return fault.phase == phase; }),
                      std::back_inserter(armed_));
  }
  if (!armed_.empty()) meter_.fail_next();
}

void Injector::disarm() {
  if (meter_.disarm()) {
    for (const history::FaultFired& event : armed_) {
      link_.record(event);
      last_struck_batch_[static_cast<std::size_t>(armed_phase_)] = event.batch;
    }
  }
  armed_.clear();
}

at::Tensor Injector::spoil_output(std::int64_t batch, std::string_view module, const at::Tensor& output) {
  if (!first_module_) first_module_ = module;
  const auto is_target = [&](const Fault& fault) { return fault.module.value_or(*first_module_) == module; };
  return fire(nan_activation, batch, is_target).empty() ? output : output.add(std::nan(""));
}

at::Tensor Injector::spoil_loss(std::int64_t batch, at::Tensor loss) {
  for (const Fault& fault : fire(loss_spike, batch)) loss = loss.mul(fault.factor.value_or(kLossSpikeFactor));
  if (!fire(nan_loss, batch).empty()) loss = loss.mul(std::nan(""));
  if (!fire(inf_loss, batch).empty()) loss = loss.add(HUGE_VAL);
  return loss;
}

double Injector::spoil_metric(std::int64_t first_batch, std::int64_t last_batch, double loss,
                              std::optional<double> best) {
  std::set<FaultKind> striking;
  for (std::int64_t index = 0; index < std::ssize(faults_); ++index) {
    const Fault& fault = faults_[index];
    if (!strikes_metric(fault.kind) || !fault.rank.contains(rank_) || !fault.batch.meets(first_batch, last_batch))
      continue;
    link_.record(history::FaultFired{index, fault.kind, last_batch});
    striking.insert(fault.kind);
  }
  if (striking.empty()) return *(last_metric_ = loss);
  if (worsens_ && last_metric_) return *last_metric_ += kWorseBy * std::abs(*last_metric_);
  if (striking.contains(nan_metric)) return std::nan("");
  return best.value_or(last_metric_.value_or(loss));
}

std::optional<double> Injector::overflow_factor(std::int64_t batch, double scale) {
  std::erase_if(lasting_scales_, [&](const auto& lasting) { return scale < lasting.second; });
  std::set<std::int64_t> striking;
  for (const history::FaultFired& event : due(grad_overflow, batch, {})) striking.insert(event.index);
  for (const auto& [index, since] : lasting_scales_) striking.insert(index);
  std::optional<double> factor;
  for (const std::int64_t index : striking) {
    const Fault& fault = faults_[index];
    link_.record(history::FaultFired{index, grad_overflow, batch});
    // A loop with no loss scale has nothing to lower, and would never get out.
    if (fault.lasting && scale > 1) lasting_scales_.try_emplace(index, scale);
    factor = factor.value_or(1) * fault.factor.value_or(kOverflowingScale / scale);
  }
  return factor;
}

std::optional<double> Injector::bad_element(std::int64_t batch, bool after_reduce) {
  const auto is_now = [&](const Fault& fault) { return fault.after_reduce == after_reduce; };
  const bool infinite = !fire(inf_grad, batch, is_now).empty();
  if (!fire(nan_grad, batch, is_now).empty()) return std::nan("");
  return infinite ? std::optional(HUGE_VAL) : std::nullopt;
}

}  // namespace misstep::probe

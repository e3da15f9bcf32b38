#include "harness/checker/tally.h"

#include <algorithm>
#include <set>
#include <tuple>
#include <utility>

namespace misstep::checker {
namespace {

BatchResult describe_batch(int rank, const BatchRecord& batch) {
  BatchResult row{.rank = rank, .batch = batch.number(), .units = batch.units(), .samples = batch.batch.samples};
  for (const history::FaultFired& fault : batch.faults) row.add_fault(fault.kind);
  const bool finished = batch.contributed() ? batch.passes.back().ran_backward() : batch.ran_backward;
  const bool ran_out = std::ranges::any_of(batch.passes, &Pass::out_of_memory);
  row.state = batch.bad_loss()     ? BatchState::bad_loss
              : batch.bad_gradient ? BatchState::bad_gradient
              : ran_out            ? (finished ? BatchState::split : BatchState::out_of_memory)
                                   : (finished ? BatchState::ok : BatchState::unfinished);
  for (const Pass& pass : batch.passes) {
    if (!pass.loss || (pass.out_of_memory && &pass != &batch.passes.back())) continue;
    const std::int64_t units = batch.batch.units;
    const double share = units > 0 ? static_cast<double>(pass.forward.units) / static_cast<double>(units) : 1;
    row.loss = row.loss.value_or(0) + pass.loss->value * share;
  }
  return row;
}

void add_row(const Window& window, Result& result) {
  const RankWindow& first = window.ranks[0];
  WindowRow row{{.index = window.index, .applied = first.applied, .scale = first.scale}};
  if (row.applied) {
    row.lr = first.end->lr;
    row.gradient_norm = first.unclipped_norm();
  }
  for (const RankWindow& rank : window.ranks) {
    if (rank.end) row.peak_bytes = std::max(row.peak_bytes, rank.end->peak_bytes);
    for (const BatchRecord& record : rank.batches) {
      BatchResult& batch = row.batches.emplace_back(describe_batch(rank.rank, record));
      for (const Restart& restart : result.restarts) {
        if (restart.batch == batch.batch) batch.add_fault(restart.kind);
      }
      if (!row.applied || !record.contributed()) {
        batch.weight = 0;
      } else if (first.weights.measured) {
        batch.weight = first.weights.of(rank.rank, record);
      }
    }
  }
  if (!row.batches.empty()) result.windows.add(row);
}

/// Whether the loop brought the batch to the point where the fault strikes.
bool reached(const Run& run, const Fault& fault, const RankWindow& rank, const BatchRecord& batch) {
  // The trainer's probe strikes an update for any batch of its window, and a program's for the last.
  const bool updates = rank.end && (run.known.exhaustive || &batch == &rank.batches.back());
  switch (fault.kind) {
    case FaultKind::grad_overflow:
    case FaultKind::nan_grad:
    case FaultKind::inf_grad:
      return fault.after_reduce && run.known.exhaustive ? updates : batch.ran_backward;
    case FaultKind::alloc_failure:
      return fault.phase == Phase::forward    ? batch.has_loss()
             : fault.phase == Phase::backward ? batch.ran_backward
                                              : updates;
    case FaultKind::nan_loss:
    case FaultKind::inf_loss:
    case FaultKind::loss_spike:
    case FaultKind::nan_activation:
      return batch.has_loss();
    case FaultKind::nan_metric:
    case FaultKind::flat_metric:
      return false;
    default:
      return run.known.exhaustive ? !batch.passes.empty() : batch.has_loss() && fault.kind != FaultKind::rank_short;
  }
}

void count_faults(const Run& run, const FaultIndex& faults, const Window& window, const RankWindow& rank,
                  Result& result) {
  std::set<std::pair<std::int64_t, std::int64_t>> fired;
  for (const history::FaultFired& fault : rank.faults) {
    // The trainer's restarts are counted with its launches.
    if (relaunches(fault.kind) && run.known.exhaustive) continue;
    if (fired.emplace(fault.index, fault.batch).second) ++result.faults[fault.index].fired;
  }
  for (const BatchRecord& batch : rank.batches) {
    for (const std::int64_t index : faults.at(batch.number())) {
      const Fault& fault = run.scenario.faults[index];
      if (relaunches(fault.kind) || result.faults[index].missed) continue;
      const bool due = fault.rank.contains(rank.rank) && reached(run, fault, rank, batch);
      if (due && std::ranges::count(batch.faults, index, &history::FaultFired::index) == 0) {
        result.faults[index].missed = window.at(rank, batch);
      }
    }
  }
}

/// A restart that never fired has missed once its batch has run. One that waits for a save is excused if the loop
/// refused that save, or ended early.
void note_pending_restarts(const Scenario& scenario, const FaultIndex& faults, const Window& window, Result& result) {
  const bool excuses_saves = result.outcome != Outcome::completed || result.checkpoints_refused > 0;
  for (const RankWindow& rank : window.ranks) {
    for (const BatchRecord& batch : rank.batches) {
      for (const std::int64_t index : faults.at(batch.number())) {
        const Fault& fault = scenario.faults[index];
        FaultResult& tally = result.faults[index];
        if (!relaunches(fault.kind) || tally.fired > 0 || tally.missed || batch.passes.empty()) continue;
        // Only rank 0 saves, and its data may have ended.
        if (fault.during != During::save || (!excuses_saves && rank.rank == 0)) tally.missed = window.at(rank, batch);
      }
    }
  }
}

void excuse_restarts_in_saves(const Scenario& scenario, Result& result) {
  for (std::size_t index = 0; index < scenario.faults.size(); ++index) {
    const Fault& fault = scenario.faults[index];
    if (fault.kind == FaultKind::restart && fault.during == During::save) result.faults[index].missed.reset();
  }
}

std::optional<FirstNonFinite> first_nonfinite(const Run& run, const Window& window) {
  // One rank's bad gradient reaches the others in their update, whichever batch they are at.
  const auto order = [](const auto& found) {
    return std::tuple(found.phase == Phase::update, found.batch, found.phase);
  };
  std::optional<FirstNonFinite> first;
  for (const RankWindow& rank : window.ranks) {
    for (const BatchRecord& batch : rank.batches) {
      const auto& found = batch.first_nonfinite;
      if (!found) continue;
      const bool injected = !run.known.exhaustive            ? batch.disturbed()
                            : found->phase != Phase::forward ? batch.bad_gradient_injected()
                            : found->module == "loss"        ? batch.bad_loss_injected()
                                                             : batch.has_fault({FaultKind::nan_activation});
      if (!first || order(*found) < order(*first))
        first = {rank.rank, found->batch, found->phase, found->module, found->injected.value_or(injected),
                 found->op, found->source};
    }
  }
  return first;
}

}  // namespace

void tally_window(const Run& run, const FaultIndex& faults, const Window& window, Result& result) {
  const RankWindow& first = window.ranks[0];
  const bool had_refused = result.checkpoints_refused > 0;
  // The window that a run was cut in has no fate.
  if (!run.end.cut || first.closed) add_row(window, result);
  if (!result.first_nonfinite) result.first_nonfinite = first_nonfinite(run, window);
  for (const RankWindow& rank : window.ranks) {
    count_faults(run, faults, window, rank, result);
    for (const Save& save : rank.saves) {
      if ((run.known.exhaustive || rank.rank == 0) && !save.checkpoint.copy.value_or(false))
        ++(save.checkpoint.saved ? result.checkpoints_saved : result.checkpoints_refused);
    }
    if (rank.end) result.peak_bytes = std::max(result.peak_bytes, rank.end->peak_bytes);
    for (const BatchRecord& batch : rank.batches) {
      if (rank.rank == 0 && !batch.passes.empty() && !rank.repeats_batch) ++result.batches_run;
      if (batch.has_loss() && result.precision.value_or(Precision::fp32) == Precision::fp32)
        result.precision = batch.loss()->precision;
    }
  }
  if (run.known.exhaustive) {
    note_pending_restarts(run.scenario, faults, window, result);
    if (!had_refused && result.checkpoints_refused > 0) excuse_restarts_in_saves(run.scenario, result);
  }
  if (first.end) result.host_syncs += first.end->host_syncs;
  if (!first.after().weights.digest.empty() &&
      (run.known.exhaustive || result.restarts.empty() || !result.restarts[0].resumed_at)) {
    result.fingerprint = first.after().weights.digest;
  }
  if (!first.after().weights.digest.empty()) result.final_scale = first.scale_after;
}

void note_unreached_faults(const Run& run, Result& result) {
  const Survey& survey = run.survey;
  // No scenario knows how long a program is, so a fault may lie past its end. And a run that died before any fault,
  // where the clean one went on, shows nothing.
  const bool died_early =
      run.end.outcome != Outcome::completed && !survey.first_fault && run.clean.end.outcome == Outcome::completed;
  for (std::size_t index = 0; index < result.faults.size(); ++index) {
    const Fault& fault = run.scenario.faults[index];
    FaultResult& tally = result.faults[index];
    const bool was_reached = !relaunches(fault.kind) && fault.kind != FaultKind::rank_short &&
                             !strikes_metric(fault.kind) && fault.rank.lowest() < std::ssize(survey.ranks) &&
                             fault.batch.lowest() < survey.ranks[fault.rank.lowest()].batches;
    if (tally.fired == 0 && !tally.missed && (died_early || (run.end.outcome == Outcome::completed && !was_reached)))
      tally.missed = {.batch = fault.batch.lowest()};
  }
}

}  // namespace misstep::checker

#include "harness/checker/tally.h"

#include <algorithm>
#include <set>
#include <tuple>
#include <utility>

namespace misstep::checker {
namespace {

BatchResult describe_batch(int rank, const BatchRecord& batch) {
  BatchResult row{.rank = rank, .batch = batch.number(), .units = batch.batch.units, .samples = batch.batch.samples};
  for (const FaultKind kind : batch.faults) row.add_fault(kind);
  const bool finished = !batch.passes.empty() && batch.passes.back().ran_backward();
  const bool ran_out = std::ranges::any_of(batch.passes, &Pass::out_of_memory);
  row.state = batch.bad_loss()       ? BatchState::bad_loss
              : batch.bad_gradient() ? BatchState::bad_gradient
              : ran_out              ? (finished ? BatchState::split : BatchState::out_of_memory)
                                     : (finished ? BatchState::ok : BatchState::unfinished);
  for (const Pass& pass : batch.passes) {
    if (!pass.loss || (pass.out_of_memory && &pass != &batch.passes.back())) continue;
    const double share = row.units > 0 ? static_cast<double>(pass.forward.units) / static_cast<double>(row.units) : 1;
    row.loss = row.loss.value_or(0) + pass.loss->value * share;
  }
  return row;
}

void add_row(const Evidence& evidence, Result& result) {
  const RankWindow& first = evidence.window.ranks[0];
  const auto& ledger = evidence.ledgers[0];
  WindowRow row{{.index = evidence.window.index, .applied = first.applied(), .scale = first.scale()}};
  if (row.applied) {
    row.lr = first.end->lr;
    row.gradient_norm = first.gradient->held.norm * first.end->multiplier;
  }
  for (const RankWindow& rank : evidence.window.ranks) {
    if (rank.end) row.peak_bytes = std::max(row.peak_bytes, rank.end->peak_bytes);
    for (std::size_t b = 0; b < rank.batches.size(); ++b) {
      BatchResult& batch = row.batches.emplace_back(describe_batch(rank.rank, rank.batches[b]));
      if (std::ranges::find(result.restarts, batch.batch, &Restart::batch) != result.restarts.end()) {
        batch.add_fault(FaultKind::restart);
      }
      const bool has_gradient =
          std::ranges::any_of(rank.batches[b].passes, [](const Pass& pass) { return pass.backward.has_value(); });
      if (!row.applied || !has_gradient) {
        batch.weight = 0;
      } else if (ledger && !ledger->broken) {
        batch.weight = ledger->weight_of(rank.rank, b);
      }
    }
  }
  if (!row.batches.empty()) result.windows.add(row);
}

/// Whether the loop brought the batch to the point where the fault strikes.
bool reached(const Fault& fault, const RankWindow& rank, const BatchRecord& batch) {
  const bool ran_backward = std::ranges::any_of(batch.passes, &Pass::ran_backward);
  switch (fault.kind) {
    case FaultKind::nan_loss:
    case FaultKind::inf_loss:
    case FaultKind::nan_activation:
      return batch.has_loss();
    case FaultKind::grad_overflow:
    case FaultKind::nan_grad:
    case FaultKind::inf_grad:
      return fault.after_reduce ? rank.end.has_value() : ran_backward;
    case FaultKind::alloc_failure:
      return fault.phase == Phase::forward    ? batch.has_loss()
             : fault.phase == Phase::backward ? ran_backward
                                              : rank.end.has_value();
    default:
      return !batch.passes.empty();
  }
}

void count_faults(const Scenario& scenario, const Window& window, const RankWindow& rank, Result& result) {
  std::set<std::pair<std::size_t, std::int64_t>> fired;
  for (const history::FaultFired& fault : rank.faults) {
    if (fault.kind == FaultKind::restart) continue;
    if (fired.emplace(fault.index, fault.batch).second) ++result.faults[fault.index].fired;
  }
  for (std::size_t index = 0; index < scenario.faults.size(); ++index) {
    const Fault& fault = scenario.faults[index];
    if (fault.kind == FaultKind::restart) continue;
    for (const BatchRecord& batch : rank.batches) {
      const bool due = fault.targets(rank.rank, batch.number()) && reached(fault, rank, batch);
      if (due && !fired.contains({index, batch.number()}) && !result.faults[index].missed) {
        result.faults[index].missed = window.at(rank, batch);
      }
    }
  }
}

/// A restart that never fired has missed once its batch has run. One that waits for a save is excused if the loop
/// refused that save, or ended early.
void note_pending_restarts(const Scenario& scenario, const Window& window, Result& result) {
  for (std::size_t index = 0; index < scenario.faults.size(); ++index) {
    const Fault& fault = scenario.faults[index];
    FaultResult& tally = result.faults[index];
    if (fault.kind != FaultKind::restart || tally.fired > 0) continue;
    if (fault.during == During::save && (result.outcome != Outcome::completed || result.checkpoints_refused > 0)) {
      tally.missed.reset();
      continue;
    }
    for (const RankWindow& rank : window.ranks) {
      for (const BatchRecord& batch : rank.batches) {
        if (!tally.missed && fault.batch.contains(batch.number()) && !batch.passes.empty()) {
          tally.missed = window.at(rank, batch);
        }
      }
    }
  }
}

std::optional<FirstNonFinite> first_nonfinite(const Window& window) {
  // One rank's bad gradient reaches the others in their update, whichever batch they are at.
  const auto order = [](const auto& found) {
    return std::tuple(found.phase == Phase::update, found.batch, found.phase);
  };
  std::optional<FirstNonFinite> first;
  for (const RankWindow& rank : window.ranks) {
    for (const BatchRecord& batch : rank.batches) {
      const auto& found = batch.first_nonfinite;
      if (!found) continue;
      const bool injected = found->phase != Phase::forward ? batch.bad_gradient_injected()
                            : found->module == "loss"      ? batch.bad_loss_injected()
                                                           : batch.has_fault({FaultKind::nan_activation});
      if (!first || order(*found) < order(*first))
        first = {rank.rank, found->batch, found->phase, found->module, found->injected.value_or(injected),
                 found->op, found->source};
    }
  }
  return first;
}

}  // namespace

void tally_window(const Scenario& scenario, const Evidence& evidence, Result& result) {
  add_row(evidence, result);
  if (!result.first_nonfinite) result.first_nonfinite = first_nonfinite(evidence.window);
  for (const RankWindow& rank : evidence.window.ranks) {
    count_faults(scenario, evidence.window, rank, result);
    for (const history::Checkpoint& checkpoint : rank.checkpoints) {
      ++(checkpoint.saved ? result.checkpoints_saved : result.checkpoints_refused);
    }
    if (rank.end) result.peak_bytes = std::max(result.peak_bytes, rank.end->peak_bytes);
    for (const BatchRecord& batch : rank.batches) {
      if (rank.rank == 0 && !batch.passes.empty()) ++result.batches_run;
      for (const Pass& pass : batch.passes) {
        if (pass.loss && result.precision.value_or(Precision::fp32) == Precision::fp32)
          result.precision = pass.loss->precision;
      }
    }
  }
  note_pending_restarts(scenario, evidence.window, result);
  const RankWindow& first = evidence.window.ranks[0];
  if (first.end) result.host_syncs += first.end->host_syncs;
  if (!first.after().weights.digest.empty()) {
    result.fingerprint = first.after().weights.digest;
    result.final_scale = first.after().scale;
  }
}

}  // namespace misstep::checker

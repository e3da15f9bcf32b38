#include <algorithm>
#include <set>
#include <utility>

#include "harness/checker/script/rules.h"

namespace misstep::checker::script {
namespace {

BatchResult row_of(int rank, const BatchTrace& batch, const Span& span) {
  BatchResult row{.rank = rank, .batch = batch.batch.batch, .units = batch.units()};
  row.samples = batch.batch.samples;
  for (const FaultKind kind : batch.faults) row.add_fault(kind);
  row.state = batch.bad_loss()      ? BatchState::bad_loss
              : batch.bad_gradient  ? BatchState::bad_gradient
              : batch.out_of_memory ? BatchState::out_of_memory
              : batch.ran_backward  ? BatchState::ok
                                    : BatchState::unfinished;
  if (batch.loss) row.loss = batch.loss->value;
  if (!span.applied() || !batch.gave_gradient) {
    row.weight = 0;
  } else if (span.content.measured) {
    const auto found = span.weights.find({rank, row.batch});
    if (found != span.weights.end() || !span.weights.empty() || span.content.shares.empty())
      row.weight = found != span.weights.end() ? found->second : 0;
  }
  return row;
}

void add_windows(const Study& run, Result& result) {
  const Course& course = *run.main();
  for (const Span& span : course.spans) {
    WindowRow row{{.index = span.index, .applied = span.applied(), .scale = course.scale_of(span)}};
    if (span.update != nullptr && span.update->end) row.peak_bytes = span.update->end->peak_bytes;
    if (row.applied) {
      const history::Clip* clip = span.content.clip;
      row.lr = span.update->end->lr;
      row.gradient_norm =
          (clip != nullptr ? clip->before.norm * span.content.since_clip : span.update->gradient.held.norm) *
          span.update->multiplier();
    }
    for (int rank = 0; rank < std::ssize(run.trace.ranks); ++rank) {
      for (std::int64_t number = span.first; number <= span.last; ++number) {
        if (const BatchTrace* batch = run.trace.ranks[rank].find(number))
          row.batches.push_back(row_of(rank, *batch, span));
      }
    }
    result.peak_bytes = std::max(result.peak_bytes, row.peak_bytes);
    result.windows.add(row);
  }
}

/// Whether the loop brought the batch to the point where the fault strikes.
bool came_to(const Fault& fault, const BatchTrace& batch, const Course* course) {
  switch (fault.kind) {
    case FaultKind::grad_overflow:
    case FaultKind::nan_grad:
    case FaultKind::inf_grad:
      return batch.ran_backward;
    case FaultKind::alloc_failure: {
      const Span* span = course != nullptr ? course->span_of(batch.batch.batch) : nullptr;
      const bool updates = span != nullptr && span->update != nullptr && span->last == batch.batch.batch;
      return fault.phase == Phase::forward    ? batch.loss.has_value()
             : fault.phase == Phase::backward ? batch.ran_backward
                                              : updates;
    }
    case FaultKind::restart:
    case FaultKind::rank_short:
      return false;
    default:
      return batch.loss.has_value();
  }
}

FaultResult count_fault(const Case& c, std::int64_t index) {
  const Fault& fault = c.scenario.faults[index];
  FaultResult counted{fault.kind};
  bool was_reached = false;
  for (int rank = 0; rank < std::ssize(c.run.trace.ranks); ++rank) {
    const RankTrace& own = c.run.trace.ranks[rank];
    std::set<std::int64_t> fired;
    for (const history::FaultFired& event : own.faults) {
      if (event.index == index) fired.insert(event.batch);
    }
    counted.fired += std::ssize(fired);
    for (const BatchTrace& batch : own.batches) {
      if (!fault.targets(rank, batch.batch.batch)) continue;
      was_reached = was_reached || (fault.kind != FaultKind::restart && fault.kind != FaultKind::rank_short);
      const bool missed = came_to(fault, batch, c.run.main()) && !fired.contains(batch.batch.batch);
      if (missed && !counted.missed) counted.missed = c.run.at(rank, batch.batch.batch);
    }
  }
  // No scenario knows how long a program is, so a fault may lie past its end.
  if (counted.fired == 0 && !was_reached && c.outcome == Outcome::completed) {
    counted.missed = {.batch = fault.batch.listed.empty() ? fault.batch.from : std::ranges::min(fault.batch.listed)};
  }
  return counted;
}

std::optional<FirstNonFinite> find_first(const Trace& trace) {
  std::optional<FirstNonFinite> first;
  for (int rank = 0; rank < std::ssize(trace.ranks); ++rank) {
    for (const BatchTrace& batch : trace.ranks[rank].batches) {
      const auto& found = batch.nonfinite;
      if (!found || (first && std::pair(first->batch, first->phase) <= std::pair(found->batch, found->phase))) continue;
      first = {rank, found->batch, found->phase, found->module, batch.disturbed(), found->op, found->source};
    }
  }
  return first;
}

}  // namespace

void tally(const Case& c, Result& result) {
  const Trace& trace = c.run.trace;
  for (std::int64_t index = 0; index < std::ssize(c.scenario.faults); ++index)
    result.faults.push_back(count_fault(c, index));
  result.batches_run = trace.batches();
  result.first_nonfinite = find_first(trace);
  result.checkpoints_saved = std::ssize(trace.ranks[0].saves);
  result.cut = trace.cut;
  for (const RankTrace& rank : trace.ranks) result.peak_bytes = std::max(result.peak_bytes, rank.end.peak_bytes);
  if (c.run.main() == nullptr) return;
  add_windows(c.run, result);
  const Study& last =
      c.references.resumed != nullptr && c.references.resumed->main() != nullptr ? *c.references.resumed : c.run;
  result.fingerprint = last.main()->lane->last.weights.digest;
  result.final_scale = last.main()->lane->last.scale;
  result.precision = precision_of(c.clean.trace);
  result.device = c.run.main()->lane->start.device;
}

}  // namespace misstep::checker::script

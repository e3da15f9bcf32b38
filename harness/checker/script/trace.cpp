#include "harness/checker/script/trace.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "harness/support/overloaded.h"

namespace misstep::checker::script {
namespace {

using namespace history;

bool was_applied(const Update& update) {
  const State& after = update.end->state;
  const auto moment = [](const State& state) { return state.first_moment ? state.first_moment->digest : ""; };
  const bool differs = after.weights.digest != update.before.weights.digest ||
                       after.optimizer.digest != update.before.optimizer.digest ||
                       moment(after) != moment(update.before);
  if (update.end->changed) return *update.end->changed && differs;
  // A schedule may well start at a rate of zero.
  return differs || (update.end->lr == 0 && update.end->multiplier > 0 && update.gradient.held.finite());
}

class RankParser {
 public:
  RankParser(const History& history, int rank, std::int64_t matched_collectives) : stream_(history.stream(rank)) {
    while (auto event = stream_.next()) {
      std::visit([&](auto& body) { take(body); }, *event);
      if (std::ssize(trace_.collectives) > matched_collectives || std::holds_alternative<End>(*event)) break;
    }
    for (const FaultFired& fault : trace_.faults) {
      if (fault.batch < std::ssize(trace_.batches)) trace_.batches[fault.batch].faults.push_back(fault.kind);
    }
  }

  RankTrace trace() && { return std::move(trace_); }

 private:
  void require(bool holds, const char* cause) const {
    if (!holds) throw InputError(stream_.place(), cause);
  }
  BatchTrace& batch() {
    require(!trace_.batches.empty(), "no batch has begun");
    return trace_.batches.back();
  }
  LaneTrace& lane(std::optional<std::int64_t> number) {
    const auto found = trace_.lanes.find(number.value_or(0));
    require(found != trace_.lanes.end(), "this lane has no \"start\" event");
    return found->second;
  }
  void add_step(std::optional<std::int64_t> number, decltype(Step::what) what) {
    lane(number).steps.push_back({std::move(what), batch().batch.batch, trace_.collectives.size()});
  }

  void take(Start& start) { trace_.lanes[start.lane.value_or(0)] = {.start = start, .last = start.state}; }
  void take(Batch& begun) {
    require(begun.batch == std::ssize(trace_.batches), "a program's batches must be numbered from 0, without gaps");
    trace_.batches.push_back({std::move(begun)});
  }
  void take(Forward& forward) {
    if (batch().forward.held_tensors == 0) batch().forward = std::move(forward);
  }
  void take(Loss& loss) {
    if (!batch().bad_loss()) batch().loss = std::move(loss);
  }
  void take(Backward& pass) {
    batch().ran_backward |= pass.completed;
    batch().gave_gradient |= !pass.added.zero();
    batch().bad_gradient |= !pass.added.finite();
    add_step(pass.lane, pass);
  }
  void take(Clip& clip) { add_step(clip.lane, clip); }
  void take(Gradient& gradient) {
    add_step(gradient.lane, Update{.gradient = gradient, .before = lane(gradient.lane).last});
  }
  void take(WindowEnd& end) {
    LaneTrace& own = lane(end.lane);
    auto* update = own.steps.empty() ? nullptr : std::get_if<Update>(&own.steps.back().what);
    require(update != nullptr && !update->end, "a window needs a \"gradient\" event before its end");
    own.last = end.state;
    update->end = std::move(end);
    update->applied = was_applied(*update);
  }
  void take(OutOfMemory& /*failure*/) { batch().out_of_memory = true; }
  void take(Collective& /*collective*/) { trace_.collectives.push_back(std::ssize(trace_.batches) - 1); }
  void take(FaultFired& fault) { trace_.faults.push_back(std::move(fault)); }
  void take(NonFinite& first) {
    if (first.batch < std::ssize(trace_.batches)) trace_.batches[first.batch].nonfinite = std::move(first);
  }
  void take(Checkpoint& checkpoint) {
    trace_.save_source = checkpoint.source.value_or("");
    if (checkpoint.saved) trace_.saves.push_back(std::ssize(trace_.batches) - 1);
  }
  void take(End& end) { trace_.end = std::move(end); }
  void take(auto& /*other*/) {}

  Stream stream_;
  RankTrace trace_{.end = {Ending::blocked}};
};

}  // namespace

bool BatchTrace::bad_loss() const { return loss && !std::isfinite(loss->value); }

bool BatchTrace::has_fault(FaultKind kind) const { return std::ranges::find(faults, kind) != faults.end(); }

bool BatchTrace::disturbed() const {
  return out_of_memory || std::ranges::any_of(faults, [](FaultKind kind) {
           return kind != FaultKind::memory_limit && kind != FaultKind::rank_stall &&
                  kind != FaultKind::degenerate_batch;
         });
}

const BatchTrace* RankTrace::find(std::int64_t batch) const {
  return batch >= 0 && batch < std::ssize(batches) ? &batches[batch] : nullptr;
}

Trace::Trace(const History& history, int rank_count) : end(find_run_end(history, rank_count)) {
  std::size_t longest = 0;
  for (int rank = 0; rank < rank_count; ++rank) {
    ranks.push_back(RankParser(history, rank, end.matched_collectives).trace());
    longest = std::max(longest, ranks.back().batches.size());
    cut = cut || ranks.back().end.cut.value_or(false);
  }
  // Whoever waits for a rank that the probe has ended is in no deadlock of the program's making.
  if (cut && end.outcome == Outcome::deadlock) end = {end.matched_collectives, end.stances, Outcome::completed};

  troubled_before_.push_back(0);
  for (std::int64_t number = 0; std::cmp_less(number, longest); ++number) {
    bool disturbed = false;
    bool bad = false;
    for (const RankTrace& rank : ranks) {
      const BatchTrace* batch = rank.find(number);
      disturbed = disturbed || (batch != nullptr && batch->disturbed());
      bad = bad || (batch != nullptr && batch->bad());
    }
    if (disturbed) last_fault = number;
    if (disturbed && !first_fault) first_fault = number;
    troubled_before_.push_back(troubled_before_.back() + (disturbed || bad ? 1 : 0));
  }
}

bool Trace::troubled(std::int64_t first, std::int64_t last) const {
  const auto at = [&](std::int64_t batch) {
    return troubled_before_[std::clamp<std::int64_t>(batch, 0, std::ssize(troubled_before_) - 1)];
  };
  return at(last + 1) > at(first);
}

bool Trace::fired(FaultKind kind) const {
  return std::ranges::any_of(ranks, [&](const RankTrace& rank) {
    return std::ranges::find(rank.faults, kind, &FaultFired::kind) != rank.faults.end();
  });
}

}  // namespace misstep::checker::script

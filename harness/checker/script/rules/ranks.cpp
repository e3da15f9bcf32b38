// no-deadlock, ranks-agree and ranks-distinct.

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <set>

#include "harness/checker/script/rules.h"

namespace misstep::checker::script {
namespace {

constexpr std::string_view kTogether = "decide together: all-reduce a flag, and then skip or stop on every rank";
constexpr Cause kHang{"no-deadlock", "deadlock", kTogether};
constexpr Cause kStopsAlone{"no-deadlock", "stops-alone", kTogether};
constexpr Cause kUneven{"no-deadlock", "uneven",
                        "give every rank the same number of batches and collectives, or use `Join`"};
constexpr Cause kParted{"ranks-agree", "parted",
                        "reduce the gradient in every window, and take each decision from a reduced value"};
constexpr Cause kSameData{"ranks-distinct", "data", "shard the data by rank, for example with a DistributedSampler"};

Location at_first_trouble(const Case& c, int rank) {
  const std::int64_t last = std::max<std::int64_t>(std::ssize(c.run.trace.ranks[rank].batches) - 1, 0);
  return c.run.at_culprit(rank, c.run.trace.first_fault.value_or(0), last);
}

void report_deadlock(const Case& c) {
  const Trace& trace = c.run.trace;
  std::vector<std::string> parts;
  std::string source;
  bool stopped = false;
  int waiting = 0;
  for (int rank = 0; rank < std::ssize(trace.ranks); ++rank) {
    const std::int64_t batch = std::ssize(trace.ranks[rank].batches) - 1;
    if (const auto* collective = std::get_if<history::Collective>(&trace.end.stances[rank])) {
      parts.push_back(fmt::format("rank {} waits in {} ({} x {}) at {}, in batch {}", rank, collective->op,
                                  collective->count, collective->dtype, collective->source.value_or("an unknown place"),
                                  batch));
      if (source.empty()) source = collective->source.value_or(""), waiting = rank;
    } else {
      const history::End& end = trace.ranks[rank].end;
      stopped = stopped || end.ending == history::Ending::stopped;
      parts.push_back(fmt::format("rank {} has {} after batch {}{}", rank,
                                  end.ending == history::Ending::completed ? "finished" : "stopped", batch,
                                  end.reason.empty() ? "" : " (" + end.reason + ")"));
    }
  }
  c.error(stopped                                                                                ? kStopsAlone
          : trace.troubled(0, trace.batches()) && c.clean.trace.end.outcome != Outcome::deadlock ? kHang
                                                                                                 : kUneven,
          at_first_trouble(c, waiting), source, fmt::format("the ranks hang: {}", fmt::join(parts, "; ")));
}

/// How many batches a rank was ahead of rank 0 at the last collective that they shared.
std::int64_t lead_of(const Trace& trace, int rank) {
  const auto matched = static_cast<std::size_t>(trace.end.matched_collectives);
  return matched == 0 ? 0 : trace.ranks[rank].collectives[matched - 1] - trace.ranks[0].collectives[matched - 1];
}

/// A program too long to run to its end hangs there all the same, if one rank has used up a batch without its
/// collective.
bool report_out_of_step(const Case& c) {
  const Trace& trace = c.run.trace;
  for (int rank = 1; rank < std::ssize(trace.ranks) && trace.cut; ++rank) {
    const std::int64_t lead = lead_of(trace, rank);
    const int ahead = lead > 0 ? rank : 0;
    const RankTrace& own = trace.ranks[ahead];
    if (lead == 0 || own.end.joins.value_or(false)) continue;
    for (const BatchTrace& batch : own.batches) {
      const std::int64_t number = batch.batch.batch;
      const BatchTrace* next = own.find(number + 1);
      if (batch.ran_backward || !trace.troubled(number, number) || next == nullptr ||
          next->batch.data == batch.batch.data)
        continue;
      c.error(kHang, c.run.at(ahead, number), batch.loss ? batch.loss->source.value_or("") : "",
              fmt::format("the ranks will hang: rank {} skipped batch {} alone, and was still a batch ahead {} batches "
                          "later, so it will run out of data while the others wait for it",
                          ahead, number, std::ssize(own.batches) - number));
      return true;
    }
  }
  return false;
}

std::vector<const Span*> applied_spans(const Course& course) {
  std::vector<const Span*> spans;
  for (const Span& span : course.spans) {
    if (span.applied()) spans.push_back(&span);
  }
  return spans;
}

void check_agreement(const Case& c, const Course& first, const Course& other) {
  const std::vector<const Span*> ours = applied_spans(first);
  const std::vector<const Span*> theirs = applied_spans(other);
  const std::size_t common = std::min(ours.size(), theirs.size());
  const auto state = [](const Span* span) -> const history::State& { return span->update->end->state; };
  // Ranks that differ only for a while, as under local SGD, have not gone on apart.
  std::size_t parted = common;
  while (parted > 0 && (state(ours[parted - 1]).weights.digest != state(theirs[parted - 1]).weights.digest ||
                        state(ours[parted - 1]).scale != state(theirs[parted - 1]).scale))
    --parted;
  if (common > 0) c.verdicts.exercised("ranks-agree");
  const bool ended_apart = !c.run.trace.cut && c.outcome == Outcome::completed &&
                           first.lane->last.weights.digest != other.lane->last.weights.digest;
  const bool joins = first.trace->end.joins.value_or(false);
  if (c.outcome == Outcome::stopped || (parted == common && (!ended_apart || joins)) ||
      (ours.empty() && theirs.empty()))
    return;
  const Span& span = parted < ours.size() ? *ours[parted] : parted < theirs.size() ? *theirs[parted] : *ours.back();
  if (c.is_echo(span.last + 1)) return;
  const bool by_scale = parted < common && state(ours[parted]).weights.digest == state(theirs[parted]).weights.digest;
  c.error(kParted,
          c.run.at_culprit(other.rank, std::min(c.run.trace.first_fault.value_or(span.first), span.first), span.last),
          span.source(),
          fmt::format("from window {} on, ranks 0 and {} went on with different {}{}", span.index, other.rank,
                      by_scale ? "loss scales" : "weights",
                      c.run.trace.end.matched_collectives == 0 ? ": they never communicate" : ""));
}

void check_distinct(const Case& c, int first_rank, int other_rank) {
  const RankTrace& first = c.run.trace.ranks[first_rank];
  std::set<std::string> inputs;
  bool same_losses = true;
  for (const BatchTrace& batch : first.batches) {
    const BatchTrace* other = c.run.trace.ranks[other_rank].find(batch.batch.batch);
    if (other == nullptr || !c.run.trace.before_faults(batch.batch.batch)) break;
    c.verdicts.exercised("ranks-distinct");
    if (other->batch.data != batch.batch.data) return;
    inputs.insert(batch.batch.data);
    same_losses = same_losses && batch.loss && other->loss && batch.loss->value == other->loss->value;
  }
  // What the first module gets may be a constant, such as positions. Then the losses must tell.
  if (inputs.empty() || (inputs.size() == 1 && !same_losses)) return;
  c.error(kSameData, c.run.at(other_rank, 0), first.batches[0].forward.source.value_or(""),
          fmt::format("ranks {} and {} trained on the same data in every batch", first_rank, other_rank));
}

}  // namespace

void check_ranks(const Case& c) {
  const Trace& trace = c.run.trace;
  if (trace.end.matched_collectives > 0 && c.outcome != Outcome::timeout) c.verdicts.exercised("no-deadlock");
  for (int rank = 0; rank < std::ssize(trace.ranks); ++rank) {
    for (int other = rank + 1; other < std::ssize(trace.ranks); ++other) check_distinct(c, rank, other);
  }
  if (c.outcome == Outcome::deadlock) return report_deadlock(c);
  if (report_out_of_step(c)) return;
  for (const Course& course : c.run.courses) {
    if (course.rank > 0) check_agreement(c, *c.run.find(course.lane_number, 0), course);
  }
}

}  // namespace misstep::checker::script

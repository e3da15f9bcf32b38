#include "harness/checker/script/course.h"

#include <algorithm>
#include <cmath>
#include <set>
#include <utility>

namespace misstep::checker::script {
namespace {

/// The commonest value, and of those the largest.
std::int64_t commonest(const std::vector<std::int64_t>& values) {
  std::map<std::int64_t, int> counts;
  for (const std::int64_t value : values) ++counts[value];
  const auto best =
      std::ranges::max_element(counts, {}, [](const auto& entry) { return std::pair(entry.second, entry.first); });
  return best != counts.end() ? best->first : 1;
}

/// From the distances between updates. Unless they are all alike, an epoch's start counts as an update, so that a
/// tail that is dropped or leaks adds nothing to the next window.
std::int64_t find_usual_size(const Course& course) {
  std::vector<std::int64_t> plain;
  std::vector<std::int64_t> within_epochs;
  std::int64_t previous = -1;
  for (const Step& step : course.lane->steps) {
    if (!std::holds_alternative<Update>(step.what) || step.batch == previous) continue;
    std::int64_t first = step.batch;
    while (first > previous + 1 && !course.crosses_epochs(first - 1, first)) --first;
    plain.push_back(step.batch - std::exchange(previous, step.batch));
    within_epochs.push_back(step.batch - first + 1);
  }
  if (plain.size() > 2 && std::ranges::count(plain, plain[0]) + 1 >= std::ssize(plain) && plain[1] == plain[0])
    return plain[0];
  return commonest(within_epochs);
}

void weigh(const Trace& trace, std::int64_t lane, Span& span) {
  for (const Share& share : span.content.shares) {
    const Step& step = trace.ranks[share.rank].lanes.at(lane).steps[share.step];
    const auto& pass = std::get<history::Backward>(step.what);
    const auto [entry, is_new] = span.weights.try_emplace({share.rank, step.batch}, 0);
    entry->second += share.factor * pass.seed * span.update->multiplier();
    span.one_term = span.one_term && is_new && pass.terms.value_or(1) == 1;
  }
  if (!span.content.measured || !std::isfinite(span.total())) span.weights.clear();
}

/// Batches that led to no update, in windows of the usual size.
void add_idle_spans(Course& course, std::int64_t first, std::int64_t last) {
  while (first <= last) {
    std::int64_t end = first;
    while (end < last && end - first + 1 < course.usual_size && !course.crosses_epochs(end, end + 1)) ++end;
    course.spans.push_back({.first = first, .last = end});
    first = end + 1;
  }
}

void find_spans(const Trace& trace, Flow& flow, Course& course) {
  std::int64_t next = 0;
  for (auto& [index, content] : flow.of_update) {
    const Step& step = course.lane->steps[index];
    std::int64_t first = step.batch - course.usual_size + 1;
    for (const Share& share : content.shares) {
      if (share.rank == course.rank) first = std::min(first, course.lane->steps[share.step].batch);
    }
    first = std::min(std::max(first, next), step.batch);
    add_idle_spans(course, next, first - 1);
    course.spans.push_back(
        {.first = first, .last = step.batch, .update = &std::get<Update>(step.what), .content = std::move(content)});
    weigh(trace, course.lane_number, course.spans.back());
    next = step.batch + 1;
  }
  const std::int64_t left = std::ssize(course.trace->batches) - next;
  add_idle_spans(course, next, next + left - 1 - (trace.cut ? left % course.usual_size : 0));
  for (std::int64_t index = 0; Span& span : course.spans) {
    span.index = index++;
    // A rank that has skipped a batch alone is one ahead of its peers.
    span.quiet = !trace.troubled(span.first - 1, span.last + (trace.ranks.size() > 1 ? 1 : 0));
  }
}

}  // namespace

double Span::total() const {
  double sum = 0;
  for (const auto& [batch, weight] : weights) sum += weight;
  return sum;
}

std::optional<double> Span::clip_limit() const {
  if (content.clip == nullptr || !content.clip->limit || !std::isfinite(*content.clip->limit)) return std::nullopt;
  return *content.clip->limit * content.since_clip * update->multiplier();
}

const Span* Course::span_of(std::int64_t batch) const {
  const auto found = std::ranges::lower_bound(spans, batch, {}, &Span::last);
  return found != spans.end() && found->first <= batch ? &*found : nullptr;
}

const history::Backward& Course::pass(std::size_t step) const {
  return std::get<history::Backward>(lane->steps[step].what);
}

bool Course::knows_epochs() const { return !trace->batches.empty() && trace->batches.back().batch.epoch.has_value(); }

bool Course::crosses_epochs(std::int64_t first, std::int64_t last) const {
  const BatchTrace* a = trace->find(first);
  const BatchTrace* b = trace->find(last);
  return a != nullptr && b != nullptr && a->batch.epoch != b->batch.epoch;
}

std::string Course::loss_source(std::int64_t batch) const {
  const BatchTrace* found = trace->find(batch);
  if (found == nullptr) return "";
  return found->loss && found->loss->source ? *found->loss->source : found->forward.source.value_or("");
}

Study::Study(const history::History& history, int ranks, const Study* clean) : trace(history, ranks) {
  std::set<std::int64_t> lanes;
  for (const auto& [number, lane] : trace.ranks[0].lanes) {
    const bool steps =
        std::ranges::any_of(lane.steps, [](const Step& step) { return std::holds_alternative<Update>(step.what); });
    if (steps || (clean != nullptr && clean->find(number, 0) != nullptr)) lanes.insert(number);
  }
  if (lanes.empty() && !trace.ranks[0].lanes.empty()) lanes.insert(trace.ranks[0].lanes.begin()->first);
  for (const std::int64_t lane : lanes) {
    std::vector<Flow> flows = follow_gradient(trace, lane);
    for (int rank = 0; rank < ranks; ++rank) {
      const RankTrace& own = trace.ranks[rank];
      if (!own.lanes.contains(lane)) continue;
      Course& course = courses.emplace_back(rank, lane, &own, &own.lanes.at(lane), std::move(flows[rank].clearings));
      const Course* known = clean != nullptr ? clean->find(lane, rank) : nullptr;
      course.usual_size = known != nullptr ? known->usual_size : find_usual_size(course);
      find_spans(trace, flows[rank], course);
    }
  }
}

const Course* Study::find(std::int64_t lane, int rank) const {
  const auto found = std::ranges::find_if(
      courses, [&](const Course& course) { return course.lane_number == lane && course.rank == rank; });
  return found != courses.end() ? &*found : nullptr;
}

Location Study::at(int rank, std::int64_t batch) const {
  if (main() == nullptr || main()->spans.empty()) return {rank, std::nullopt, batch};
  const Span* span = main()->span_of(batch);
  return {rank, (span != nullptr ? *span : main()->spans.back()).index, batch};
}

Location Study::at_culprit(int rank, std::int64_t first, std::int64_t last) const {
  for (std::int64_t number = first; number <= last; ++number) {
    for (const bool own_fault : {true, false}) {
      for (int any = 0; any < std::ssize(trace.ranks); ++any) {
        const BatchTrace* batch = trace.ranks[any].find(number);
        if (batch != nullptr && (own_fault ? batch->disturbed() : batch->bad())) return at(any, number);
      }
    }
  }
  return at(rank, last);
}

}  // namespace misstep::checker::script

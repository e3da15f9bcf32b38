// patience-exact. Without a declared patience any stop is sound, and only never stopping is worth a word.

#include <fmt/format.h>

#include <algorithm>
#include <utility>

#include "harness/checker/script/rules.h"
#include "harness/support/text.h"

namespace misstep::checker::script {
namespace {

constexpr std::string_view kPatience = "patience-exact";
constexpr Cause kNeverStops{kPatience, "never-stops",
                            "count the bad windows in a row, and raise when the count exceeds a limit"};
constexpr Cause kLate{kPatience, "late", "count first, then compare with >"};
constexpr Cause kEarly{kPatience, "early", "compare the count with >, and clear it where the policy says"};
/// Fewer show nothing: any patience would outlast them.
constexpr std::int64_t kFewestBadBatches = 8;

/// The batches within which the declared policy ends the run.
struct Due {
  std::int64_t first;
  std::int64_t last;
  std::string why;
};

class Counter {
 public:
  explicit Counter(const PatiencePolicy& policy) : policy_(policy) {}

  /// True once the patience is exceeded.
  bool take(bool bad, bool clean, std::optional<std::int64_t> epoch) {
    const bool new_epoch = std::exchange(epoch_, epoch) != epoch;
    if (policy_.reset == PatiencePolicy::Reset::epoch ? new_epoch
                                                      : policy_.reset == PatiencePolicy::Reset::clean && clean)
      count_ = 0;
    return bad && ++count_ > policy_.limit;
  }

 private:
  PatiencePolicy policy_;
  std::int64_t count_ = 0;
  std::optional<std::int64_t> epoch_;
};

std::optional<Due> due_by_losses(const RankTrace& rank, const PatiencePolicy& policy) {
  Counter counter(policy);
  for (const BatchTrace& batch : rank.batches) {
    if (!counter.take(batch.bad_loss(), batch.loss && !batch.bad_loss(), batch.batch.epoch)) continue;
    return Due{batch.batch.batch, batch.batch.batch,
               fmt::format("non-finite loss number {} exceeds the patience", policy.limit + 1)};
  }
  return std::nullopt;
}

std::optional<Due> due_by_windows(const Case& c, const std::optional<PatiencePolicy>& patience,
                                  bool stops_at_bad_gradient) {
  const Course& course = *c.run.main();
  Counter counter(patience.value_or(PatiencePolicy{}));
  for (const Span& span : course.spans) {
    bool lost = false;
    bool overflow = false;
    for (const RankTrace& rank : c.run.trace.ranks) {
      for (std::int64_t number = span.first; number <= span.last && rank.find(number) != nullptr; ++number) {
        lost = lost || rank.batches[number].bad_loss() || rank.batches[number].out_of_memory;
        overflow = overflow || rank.batches[number].bad_gradient;
      }
    }
    // The window may have been left half done.
    const std::int64_t last = std::max(span.last, span.update == nullptr ? span.first + course.usual_size - 1 : 0);
    if (overflow && stops_at_bad_gradient)
      return Due{span.first, last, "its gradient was not finite, and `bad_grads: stop` is declared"};
    const bool counts = lost || (overflow && course.scale_of(span) <= 1);
    if (patience && counter.take(counts, !lost && !overflow, course.trace->batches[span.last].batch.epoch)) {
      return Due{span.first, last, fmt::format("bad window number {} exceeds the patience", patience->limit + 1)};
    }
  }
  return std::nullopt;
}

void check_declared_stop(const Case& c) {
  const auto patience = c.declares("patience") ? c.policy().patience : std::nullopt;
  const bool by_losses = patience && patience->counts == PatiencePolicy::Counts::loss;
  const bool stops_at_bad_gradient = c.declares("bad_grads") && c.policy().bad_grads == BadGrads::stop;
  std::optional<Due> due = due_by_windows(c, by_losses ? std::nullopt : patience, stops_at_bad_gradient);
  for (const RankTrace& rank : c.run.trace.ranks) {
    const auto own = by_losses ? due_by_losses(rank, *patience) : std::nullopt;
    if (own && (!due || own->last < due->last)) due = own;
  }
  const std::int64_t last = c.run.trace.batches() - 1;
  if (c.run.trace.troubled(0, last)) c.verdicts.exercised(kPatience);
  if (due && last > due->last) {
    c.error(kLate, c.run.at(0, due->last), c.run.main()->loss_source(due->last),
            fmt::format("the run should have stopped at batch {}: {}", due->last, due->why));
  } else if (!due && c.outcome == Outcome::stopped && c.declares("patience")) {
    const history::End& end = c.run.trace.ranks[c.run.trace.end.rank].end;
    c.error(kEarly, c.run.at(0, last), end.source.value_or(c.run.main()->loss_source(last)),
            fmt::format("the run stopped at batch {}, before the declared patience ran out", last));
  }
}

}  // namespace

void check_stopping(const Case& c) {
  if (c.declares("patience") || (c.declares("bad_grads") && c.policy().bad_grads == BadGrads::stop))
    return check_declared_stop(c);
  const Trace& trace = c.run.trace;
  if (!trace.first_fault) return;
  if (c.outcome == Outcome::stopped) c.verdicts.exercised(kPatience);
  if (c.outcome != Outcome::completed || !c.under_endless_fault() || c.harmed_after) return;
  const Course& course = *c.run.main();
  const std::int64_t batches = trace.batches() - *trace.first_fault;
  // Where one rank's batches are dropped and the others' are applied, training goes on.
  const bool trains = std::ranges::any_of(
      course.spans, [&](const Span& span) { return span.applied() && span.first >= *trace.first_fault; });
  if (batches < kFewestBadBatches || trains) return;
  c.warn(kNeverStops, c.run.at_culprit(0, *trace.first_fault, *trace.first_fault),
         course.loss_source(*trace.first_fault),
         fmt::format("no stop under endless NaNs: the run went through {} in a row, applied nothing, and {}",
                     counted(batches, "bad batch", "bad batches"),
                     trace.cut ? "was still going" : "ended as if all were well"));
}

}  // namespace misstep::checker::script

// rerun-identical and resume-identical, which compare a run with another.

#include <fmt/format.h>

#include <algorithm>

#include "harness/checker/script/rules.h"

namespace misstep::checker::script {
namespace {

constexpr std::string_view kResume = "resume-identical";
constexpr Cause kUnseeded{"rerun-identical", "unseeded",
                          "seed PyTorch, NumPy and `random` before the model and the data are made"};
constexpr Cause kResumeFails{kResume, "cannot-resume",
                             "save under a temporary name, and rename the file once it is whole"};
constexpr Cause kResumeDiffers{
    kResume, "differs",
    "also save and restore the optimizer, the scheduler, the scaler, the random state and the place in the data"};

struct Milestone {
  const history::State* state;
  std::int64_t batch;  ///< The last before it.
};

/// The state at the start, and after each window.
std::vector<Milestone> milestones_of(const Course& course) {
  std::vector<Milestone> all{{&course.lane->start.state, -1}};
  for (const Span& span : course.spans) {
    if (span.applied()) all.push_back({&span.update->end->state, span.last});
  }
  return all;
}

bool same_weights(const Milestone& a, const Milestone& b) { return a.state->weights.digest == b.state->weights.digest; }

/// The first batch at which two clean runs differ.
std::optional<std::int64_t> find_difference(const Study& first, const Study& second) {
  for (const Course& course : first.courses) {
    const Course* other = second.find(course.lane_number, course.rank);
    if (other == nullptr) continue;
    const std::vector<Milestone> ours = milestones_of(course);
    const std::vector<Milestone> theirs = milestones_of(*other);
    const auto [a, b] = std::ranges::mismatch(ours, theirs, same_weights);
    if (a != ours.end() && b != theirs.end()) return a->batch;
  }
  return std::nullopt;
}

/// How a resumed run leaves an unbroken one. Empty if it does not.
std::string departure(const Study& unbroken, const Study& resumed) {
  if (unbroken.main() == nullptr) return "";
  const std::vector<Milestone> whole = milestones_of(*unbroken.main());
  const std::vector<Milestone> rest = milestones_of(*resumed.main());
  const auto from = std::ranges::find_if(whole, [&](const Milestone& any) { return same_weights(any, rest[0]); });
  if (from == whole.end()) return "it resumed with weights that the unbroken run never had";
  const auto [a, b] = std::mismatch(
      from + 1, whole.end(), rest.begin() + 1, rest.end(),
      [](const Milestone& x, const Milestone& y) { return same_weights(x, y) && x.state->scale == y.state->scale; });
  const std::string place = fmt::format("it resumed after batch {}", from->batch);
  if (a == whole.end() && b != rest.end() && !unbroken.trace.cut)
    return place + ", and made more updates than the unbroken run";
  if (a != whole.end() && b == rest.end() && !resumed.trace.cut)
    return place + ", and made fewer updates than the unbroken run";
  if (a == whole.end() || b == rest.end()) return "";
  const BatchTrace* expected = unbroken.trace.ranks[0].find(from->batch + 1);
  const bool same_data = expected != nullptr && expected->batch.data == resumed.trace.ranks[0].batches[0].batch.data;
  const std::string what = a->state->scale != b->state->scale
                               ? fmt::format("the loss scale is {:g} and not {:g}", b->state->scale, a->state->scale)
                           : !same_data ? "its first batch is not the one that came next"
                           : from->state->optimizer.digest != rest[0].state->optimizer.digest
                               ? "the optimizer's state is not the one that went with those weights"
                               : fmt::format("the weights differ from batch {} on, on the same data", a->batch);
  return place + ", and " + what;
}

void check_resume(const Case& c, const Study& resumed, bool repeatable) {
  const Trace& trace = c.run.trace;
  const Location where = c.run.at(0, trace.batches() - 1);
  const RunEnd& end = resumed.trace.end;
  if (end.outcome == Outcome::timeout) return c.verdicts.inconclusive(kResume, "the resumed run timed out");
  if (end.outcome != Outcome::completed) {
    if (trace.ranks[0].saves.empty())
      return c.verdicts.inconclusive(
          kResume, "the script could not resume, and had not called torch.save before it was killed: " + end.reason);
    return c.error(kResumeFails, where, resumed.trace.ranks[end.rank].end.source.value_or(""),
                   "the script had saved a checkpoint, and could not resume: " + end.reason);
  }
  if (!repeatable)
    return c.verdicts.inconclusive(kResume, "two unbroken runs differ already, so there is nothing to compare with");
  if (resumed.main() == nullptr) return c.verdicts.inconclusive(kResume, "the resumed script ran no batch");
  c.verdicts.exercised(kResume);

  const std::string how = departure(c.references.unbroken != nullptr ? *c.references.unbroken : c.clean, resumed);
  if (how.empty()) return;
  c.error(kResumeDiffers, where,
          trace.ranks[0].saves.empty() ? resumed.main()->loss_source(0) : trace.ranks[0].save_source,
          fmt::format("killed at batch {}, the run does not go on as an unbroken one: {}", *where.batch, how));
}

}  // namespace

void check_repeats(const Case& c) {
  const Study* rerun = c.references.rerun;
  const auto differs = rerun != nullptr ? find_difference(c.clean, *rerun) : std::nullopt;
  if (rerun != nullptr && c.scenario.rerun) c.verdicts.exercised("rerun-identical");
  if (differs && c.scenario.rerun) {
    c.warn(kUnseeded, {.rank = 0}, c.run.main()->loss_source(0),
           fmt::format(
               "the run is unseeded, or not deterministic: a second one {}",
               *differs < 0 ? "starts from other weights" : fmt::format("has other weights after batch {}", *differs)));
  }
  if (c.references.resumed != nullptr) check_resume(c, *c.references.resumed, !differs);
}

}  // namespace misstep::checker::script

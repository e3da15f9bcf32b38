#include <fmt/format.h>

#include "harness/checker/property.h"

namespace misstep::checker {
namespace {

class RerunIdentical : public Check {
 public:
  using Check::Check;

  void on_end() override {
    if (run_.rerun == nullptr || run_.end.outcome == Outcome::timeout) return;
    const auto outcome = find_run_end(*run_.rerun, run_.policy.ranks).outcome;
    if (!outcome || outcome == Outcome::timeout) return inconclusive("the second run did not finish");
    exercised();
    for (int rank = 0; rank < run_.policy.ranks; ++rank) compare(rank);
  }

 private:
  void compare(int rank) {
    history::Stream first = run_.history.stream(rank);
    history::Stream second = run_.rerun->stream(rank);
    Location where{rank, 0};
    for (auto a = first.next(), b = second.next(); a && b; a = first.next(), b = second.next()) {
      if (const auto* batch = std::get_if<history::Batch>(&*a)) where.batch = batch->batch;
      // The reference run is made only once.
      if (const auto* launch = std::get_if<history::Launch>(&*a); launch != nullptr && launch->reference) return;
      if (const auto* start = std::get_if<history::Start>(&*a)) where = {rank, start->window.value_or(0)};
      // Comparing the encoded events makes NaN equal to NaN.
      if (history::encode(rank, *a) != history::encode(rank, *b)) {
        return violated("differs", where,
                        fmt::format("a second run first differs at a \"{}\" event {}", history::kEventTypes[a->index()],
                                    where.batch ? fmt::format("of batch {}", *where.batch) : "before the first batch"));
      }
      if (std::holds_alternative<history::WindowEnd>(*a)) ++*where.window;
    }
  }
};

}  // namespace

Property rerun_identical() {
  return {"rerun-identical",
          "safety",
          "The same scenario gives the same history.",
          "The scenario is run a second time, in new processes, and the histories are compared event by event. Not "
          "exercised with `\"rerun\": false`.",
          "seed every source of randomness, and use deterministic algorithms",
          make_check<RerunIdentical>};
}

}  // namespace misstep::checker

#include <fmt/format.h>

#include "harness/checker/property.h"

namespace misstep::checker {
namespace {

constexpr Cause kRerunDiffers{"differs"};
constexpr Cause kUnseeded{"unseeded", "seed PyTorch, NumPy and `random` before the model and the data are made",
                          Gravity::choice};

class RerunIdentical : public Check {
 public:
  using Check::Check;

 private:
  void on_end() override {
    const history::History* rerun = run_.history.run(history::Role::rerun);
    if (rerun == nullptr || !run_.is_main) return;
    if (!run_.known.exhaustive) return compare_weights();
    if (run_.end.outcome == Outcome::timeout) return;
    const auto outcome = find_run_end(*rerun, run_.policy.ranks).outcome;
    if (!outcome || outcome == Outcome::timeout) return inconclusive("the second run did not finish");
    for (int rank = 0; rank < run_.policy.ranks; ++rank) compare_events(*rerun, rank);
  }

  /// A program's events may differ in what does not matter, such as the moment at which a collective is announced.
  void compare_weights() {
    const std::optional<Repeatability>& rerun = run_.clean.rerun;
    if (!run_.scenario.rerun || !rerun) return;
    set_evidence(rerun->updates);
    if (!rerun->differs_after) return;
    found(kUnseeded, {.rank = 0}, run_.clean.loss_source,
          fmt::format("the run is unseeded, or not deterministic: a second one {}",
                      *rerun->differs_after < 0
                          ? "starts from other weights"
                          : fmt::format("has other weights after batch {}", *rerun->differs_after)));
  }

  void compare_events(const history::History& rerun, int rank) {
    history::Stream first = run_.history.stream(rank);
    history::Stream second = rerun.stream(rank);
    std::int64_t windows = 1;  // The one that the run ends in counts too.
    set_evidence(windows);
    Location where{rank, 0};
    for (auto a = first.next(), b = second.next(); a && b; a = first.next(), b = second.next()) {
      if (const auto* batch = std::get_if<history::Batch>(&*a)) where.batch = batch->batch;
      // The reference run is made only once.
      if (const auto* launch = std::get_if<history::Launch>(&*a); launch != nullptr && launch->reference) return;
      if (const auto* start = std::get_if<history::Start>(&*a)) where = {rank, start->window.value_or(0)};
      // Comparing the encoded events makes NaN equal to NaN.
      if (history::encode(rank, *a) != history::encode(rank, *b)) {
        return found(kRerunDiffers, where, "",
                     fmt::format("a second run first differs at a \"{}\" event {}", history::kEventTypes[a->index()],
                                 where.batch ? fmt::format("of batch {}", *where.batch) : "before the first batch"));
      }
      if (!std::holds_alternative<history::WindowEnd>(*a)) continue;
      ++*where.window;
      set_evidence(windows++);
    }
  }
};

}  // namespace

Property rerun_identical() {
  return {"rerun-identical",
          "safety",
          "The same scenario gives the same history.",
          "The scenario is run a second time, in new processes, and the histories are compared event by event, or for "
          "a script by their weights. Not "
          "exercised with `\"rerun\": false`.",
          "seed every source of randomness, and use deterministic algorithms",
          {make_check<RerunIdentical>},
          "a second run that trains"};
}

}  // namespace misstep::checker

#include <fmt/format.h>

#include "harness/checker/property.h"

namespace misstep::checker {
namespace {

class NoDeadlock : public Check {
 public:
  using Check::Check;

  void on_window(const Evidence& evidence) override {
    if (first_left_waiting_) return;
    for (const RankWindow& rank : evidence.window.ranks) {
      if (rank.ending != history::Ending::blocked) continue;
      // A rank that waits after closing this window waits in the next, which another rank may yet show more of.
      where_ = evidence.window.at(rank);
      first_left_waiting_ = !rank.end;
      if (first_left_waiting_) return;
    }
  }

  void on_end() override {
    if (run_.end.matched_collectives > 0 && run_.end.outcome != Outcome::timeout) exercised();
    if (run_.end.outcome == Outcome::deadlock) violated("deadlock", where_, run_.end.reason);
  }

 private:
  Location where_;
  bool first_left_waiting_ = false;
};

}  // namespace

Property no_deadlock() {
  return {
      "no-deadlock",
      "safety",
      "No rank waits for a collective that will never be matched.",
      "Each rank announces a collective before it enters. Announcements that differ, or one whose peer has "
      "finished, are a deadlock. No clock is involved, so a slow rank raises no alarm. Exercised by any collective.",
      "have every rank join every collective, also when it has nothing to add, and decide skips together",
      make_check<NoDeadlock>};
}

}  // namespace misstep::checker

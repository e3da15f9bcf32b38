#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <map>

#include "harness/checker/property.h"
#include "harness/history/matching.h"

namespace misstep::checker {
namespace {

constexpr std::string_view kDecideTogether = "decide together: all-reduce a flag, and then skip or stop on every rank";
constexpr Cause kDeadlock{"deadlock", kDecideTogether};
constexpr Cause kStopsAlone{"stops-alone", kDecideTogether, Gravity::choice_unless_expected};
constexpr Cause kUneven{"uneven", "give every rank the same number of batches and collectives, or use `Join`"};

class NoDeadlock : public Check {
 public:
  using Check::Check;

 private:
  struct LoneSkip {
    Location where;
    std::string source;
    std::string data;
    bool moved_on = false;  ///< To other data, so that the batch is used up.
  };

  void on_window(const Evidence& evidence) override {
    const Window& window = evidence.window;
    if (!run_.is_main) return;
    if (!trouble_ || (trouble_->batch < run_.survey.first_fault && window.troubled()))
      trouble_ = window.first_trouble();
    for (const RankWindow& rank : window.ranks) {
      if (!run_.known.exhaustive) note_skips(window, rank);
      if (rank.ending != history::Ending::blocked || first_left_waiting_) continue;
      // A rank that waits after closing this window waits in the next, which another rank may yet show more of.
      where_ = window.at(rank);
      first_left_waiting_ = !rank.end;
    }
  }

  void on_end() override {
    const RunEnd& end = run_.end;
    if (!run_.is_main) return;
    if (end.outcome != Outcome::timeout) set_evidence(end.matched_collectives);
    if (run_.known.exhaustive) {
      if (end.outcome == Outcome::deadlock) found(kDeadlock, where_, "", end.reason);
    } else if (end.outcome == Outcome::deadlock || end.stopped_alone) {
      report_waiting();
    } else if (end.cut) {
      report_out_of_step();
    }
  }

  void note_skips(const Window& window, const RankWindow& rank) {
    for (const BatchRecord& batch : rank.batches) {
      const auto earlier = skips_.find(rank.rank);
      if (earlier != skips_.end()) {
        LoneSkip& skip = earlier->second;
        skip.moved_on |= batch.batch.data != skip.data && batch.number() == *skip.where.batch + 1;
        if (skip.moved_on) return;
      }
      if (!batch.ran_backward && batch.troubled())
        skips_[rank.rank] = {window.at(rank, batch), batch.loss_source(), batch.batch.data};
    }
  }

  void report_waiting() {
    std::vector<std::string> parts;
    std::string source;
    for (std::size_t rank = 0; rank < run_.end.stances.size(); ++rank) {
      const std::int64_t batch = run_.survey.ranks[rank].batches - 1;
      if (const auto* collective = std::get_if<history::Collective>(&run_.end.stances[rank])) {
        const std::string size =
            collective->count > 0 ? fmt::format(" ({} x {})", collective->count, collective->dtype) : "";
        parts.push_back(fmt::format("rank {} waits in {}{} at {}, in batch {}", rank,
                                    history::name_of_wait(*collective), size,
                                    collective->source.value_or("an unknown place"), batch));
        if (source.empty()) source = collective->source.value_or("");
      } else {
        const auto& end = std::get<history::End>(run_.end.stances[rank]);
        parts.push_back(fmt::format("rank {} has {} after batch {}{}", rank,
                                    end.ending == history::Ending::completed ? "finished" : "stopped", batch,
                                    end.reason.empty() ? "" : " (" + end.reason + ")"));
        if (end.ending == history::Ending::stopped && end.source) source = *end.source;
      }
    }
    const bool by_fault = trouble_ && run_.clean.end.outcome != Outcome::deadlock;
    found(run_.end.stopped_alone ? kStopsAlone
          : by_fault             ? kDeadlock
                                 : kUneven,
          trouble_.value_or(where_), source,
          fmt::format("{}: {}",
                      run_.end.stopped_alone ? "one rank stops alone, and the others hang until the launcher kills them"
                                             : "the ranks hang",
                      fmt::join(parts, "; ")));
  }

  /// A program too long to run to its end hangs there all the same, if one rank has used up a batch without its
  /// collective.
  void report_out_of_step() {
    const auto& ranks = run_.survey.ranks;
    const auto [behind, ahead] = std::ranges::minmax_element(ranks, {}, &Survey::Rank::batch_at_last_collective);
    if (behind->batch_at_last_collective == ahead->batch_at_last_collective) return;
    for (const auto& [rank, skip] : skips_) {
      const Survey::Rank& own = ranks[rank];
      if (!skip.moved_on || own.end.joins.value_or(false) ||
          own.batch_at_last_collective == behind->batch_at_last_collective)
        continue;
      return found(
          kDeadlock, skip.where, skip.source,
          fmt::format("the ranks will hang: rank {} skipped batch {} alone, and was still a batch ahead {} batches "
                      "later, so it will run out of data while the others wait for it",
                      rank, *skip.where.batch, own.batches - *skip.where.batch));
    }
  }

  Location where_;
  bool first_left_waiting_ = false;
  std::optional<Location> trouble_;
  std::map<int, LoneSkip> skips_;
};

}  // namespace

Property no_deadlock() {
  return {
      "no-deadlock",
      "safety",
      "No rank waits for a collective that will never be matched.",
      "Each rank announces a collective, a send or a receive before it waits for it. Announcements of one group that "
      "differ, ranks that wait for each other, and a wait for one that has finished, are a deadlock. No clock is "
      "involved, so a slow rank raises no alarm. Exercised by any collective.",
      "have every rank join every collective, also when it has nothing to add, and decide skips together",
      {make_check<NoDeadlock>},
      "several ranks",
      "collective"};
}

}  // namespace misstep::checker

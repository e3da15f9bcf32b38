#include <fmt/format.h>

#include <algorithm>
#include <deque>

#include "harness/checker/properties/ranks/checks.h"

namespace misstep::checker {
namespace {

constexpr Cause kParted{"parted", "reduce the gradient in every window, and take each decision from a reduced value"};
constexpr Cause kCopiesDrift{
    .name = "copies-drift",
    .fix =
        "give the ranks of a tensor-parallel group the same seed and the same batches, by keying the sampler on the "
        "data-parallel rank, and reduce the gradient of whatever is replicated",
    .since = 3};
/// Ranks that are further out of step than this are compared by their last states alone.
constexpr std::size_t kMostUpdatesAhead = 256;

class RanksAgree : public Check {
 public:
  using Check::Check;

 private:
  struct AfterUpdate {
    std::string weights;
    double scale;
    Location where;
    std::string source;
  };
  /// A rank beside rank 0. Ranks may be out of step, so each one's n-th update is compared with the other's.
  struct Peer {
    std::deque<AfterUpdate> ours;
    std::deque<AfterUpdate> theirs;
    std::optional<AfterUpdate> apart_since;
    bool by_scale = false;
    bool ends_apart = false;
  };

  void on_window(const Evidence& evidence) override {
    const Window& window = evidence.window;
    if (window.ranks.size() < 2 || evidence.harmed_after || parted_) return;
    if (!trouble_ && !evidence.before_faults) trouble_ = window.first_trouble();
    if (!run_.known.exhaustive) pair_updates(window);
    if (!window.complete()) return;
    exercised();
    const bool decides_together =
        run_.known.exhaustive || (checks("agreement") && run_.policy.agreement == Agreement::vote);
    const bool compares_copies =
        run_.known.exhaustive || (checks("replica_check") && run_.policy.replica_check && window.in_step());
    for (const RankWindow& rank : window.ranks) {
      if (decides_together && !parted_) check_decision(evidence, rank);
      if (compares_copies && !parted_ && goes_on_unchecked(evidence)) check_copies(window, rank);
    }
  }

  /// Ranks that differ only for a while, as under local SGD, have not gone on apart. Ranks that hang have another
  /// cause.
  void on_end() override {
    const RunEnd& end = run_.end;
    if (parted_ || end.outcome == Outcome::deadlock || run_.findings.has_error("no-deadlock")) return;
    if (run_.survey.sharded && run_.findings.has_error("ranks-agree")) return;
    for (std::size_t rank = 1; rank < peers_.size(); ++rank) {
      const Peer& peer = peers_[rank];
      const bool ended_apart = peer.ends_apart && !end.cut && end.outcome == Outcome::completed &&
                               !run_.survey.harmed_after && !run_.survey.ranks[0].end.joins.value_or(false) &&
                               !(peer.ours.empty() && peer.theirs.empty());
      if (!peer.apart_since && !ended_apart) continue;
      const AfterUpdate& first = peer.apart_since     ? *peer.apart_since
                                 : !peer.ours.empty() ? peer.ours.front()
                                                      : peer.theirs.front();
      // A stop is the right answer to a drift, and may come before ranks that work apart on purpose meet again.
      const bool by_own_decision =
          !run_.survey.before_faults(*first.where.batch) && !run_.survey.fired.contains(FaultKind::rank_drift);
      if (end.outcome == Outcome::stopped && !by_own_decision) continue;
      const Location where = trouble_ && trouble_->batch <= first.where.batch ? *trouble_ : first.where;
      if (run_.survey.sharded && !peer.by_scale) {
        report_drift(static_cast<int>(rank), where, first);
        continue;
      }
      found(kParted, where, first.source,
            fmt::format("from window {} on, ranks 0 and {} went on with different {}{}", *first.where.window, rank,
                        peer.apart_since && peer.by_scale ? "loss scales" : "weights",
                        end.matched_collectives == 0 ? ": they never communicate" : ""));
    }
  }

  void report_drift(int rank, const Location& where, const AfterUpdate& first) {
    const Survey& survey = run_.survey;
    const bool by_data = survey.may_share_data(0, rank) && survey.ranks[0].first_data != survey.ranks[rank].first_data;
    found(kCopiesDrift, where, first.source,
          fmt::format("ranks 0 and {} hold copies of the same parameters, which differ from window {} on{}", rank,
                      *first.where.window, by_data ? ": they work on one batch together, and were given two" : ""));
  }

  void pair_updates(const Window& window) {
    peers_.resize(window.ranks.size());
    for (std::size_t number = 1; number < peers_.size(); ++number) {
      Peer& peer = peers_[number];
      for (const auto& [rank, updates] :
           {std::pair(&window.ranks[0], &peer.ours), std::pair(&window.ranks[number], &peer.theirs)}) {
        if (!rank->applied || updates->size() == kMostUpdatesAhead) continue;
        updates->push_back({rank->after().weights.digest,
                            rank->scale_after,
                            {static_cast<int>(number), window.index, window.at(*rank).batch},
                            rank->step_source()});
      }
      for (; !peer.ours.empty() && !peer.theirs.empty(); peer.ours.pop_front(), peer.theirs.pop_front()) {
        const bool same_weights = peer.ours.front().weights == peer.theirs.front().weights;
        if (same_weights && peer.ours.front().scale == peer.theirs.front().scale) {
          peer.apart_since.reset();
        } else if (!peer.apart_since) {
          peer.apart_since = peer.ours.front();
          peer.by_scale = same_weights;
        }
      }
      peer.ends_apart = window.ranks[0].after().weights.digest != window.ranks[number].after().weights.digest;
    }
  }

  void report(const Window& window, const Location& where, std::string message) {
    found(kParted, where, window.ranks[0].step_source(), std::move(message));
    parted_ = true;
  }

  void check_decision(const Evidence& evidence, const RankWindow& rank) {
    const Window& window = evidence.window;
    const RankWindow& first = window.ranks[0];
    const auto stepped = [&](const RankWindow& any) { return any.applied || evidence.ruling(any).stepped; };
    const bool completed_apart = rank.stopped() ? first.ending == history::Ending::completed
                                                : first.stopped() && rank.ending == history::Ending::completed;
    if (stepped(rank) != stepped(first)) {
      const RankWindow& skipper = stepped(rank) ? first : rank;
      report(window, window.at_culprit(skipper),
             fmt::format("rank {} applied window {} and rank {} skipped it", stepped(rank) ? rank.rank : 0,
                         window.index, skipper.rank));
    } else if (completed_apart) {
      report(window, window.at(rank),
             fmt::format("in the last window, only one of ranks 0 and {} chose to stop", rank.rank));
    }
  }

  void check_copies(const Window& window, const RankWindow& rank) {
    const RankWindow& first = window.ranks[0];
    if (rank.scale_after != first.scale_after) {
      report(window, at_drift(window, rank),
             fmt::format("after window {} the ranks went on with different scales: {:g} on rank 0, {:g} on rank {}",
                         window.index, first.scale_after, rank.scale_after, rank.rank));
    } else if (rank.after().weights.digest != first.after().weights.digest) {
      report(window, at_drift(window, rank),
             fmt::format("after window {} ranks 0 and {} went on with different weights", window.index, rank.rank));
    }
  }

  /// A difference is tolerated until the declared check, which must then end the run.
  [[nodiscard]] bool goes_on_unchecked(const Evidence& evidence) const {
    return (!run_.policy.replica_check || evidence.rulings.replica_check_due) &&
           !std::ranges::all_of(evidence.window.ranks, &RankWindow::stopped);
  }

  static Location at_drift(const Window& window, const RankWindow& rank) {
    for (const RankWindow& any : window.ranks) {
      for (const BatchRecord& batch : any.batches) {
        if (batch.has_fault({FaultKind::rank_drift})) return window.at(any, batch);
      }
    }
    return window.at_culprit(rank);
  }

  bool parted_ = false;
  std::vector<Peer> peers_;
  std::optional<Location> trouble_;
};

}  // namespace

Property ranks_agree() {
  return {"ranks-agree",
          "safety",
          "Ranks take the same decisions, and never go on with different weights or scales past their declared check.",
          "After each window the ranks' decisions, scales and digests are compared. Without a `replica_check`, any "
          "difference counts at once or, in a script, if it lasts. Shards must also be skipped and clipped alike, and "
          "`against_ranks` compares the updates with those of another number of ranks. Exercised on two or more ranks.",
          "reduce the skip flag over the ranks before acting on it, and compare digests now and then",
          {check_shards, make_check<RanksAgree>, check_against_ranks},
          "several ranks"};
}

}  // namespace misstep::checker

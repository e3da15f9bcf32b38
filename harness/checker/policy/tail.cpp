#include "harness/checker/policy/tail.h"

#include <algorithm>

namespace misstep::checker {

std::optional<TailSeen> TailFinder::find(const Window& window, const RankWindow& rank) {
  const auto tail = window.quiet && rank.closed && !rank.repeats_batch ? classify(window, rank) : std::nullopt;
  // What is left at the very end is dropped whatever the loop does between epochs.
  if (!tail || (tail->kind == Tail::drop && rank.ending && has_seen_one_)) return std::nullopt;
  has_seen_one_ = true;
  return tail;
}

std::optional<TailSeen> TailFinder::classify(const Window& window, const RankWindow& rank) const {
  const BatchRecord& last = rank.batches.back();
  const bool ends_epoch = !survey_.knows_epochs || last.last_of_epoch || (rank.ending && !cut_);
  if (!rank.gradient) {
    // The batch may have been for another optimizer alone.
    const bool is_own = std::ranges::any_of(last.passes, [&](const Pass& pass) {
      return pass.contribution && !others_sites_.contains(pass.contribution->site);
    });
    // The update that takes it may have been next when the run was cut.
    const bool may_be_used = cut_ && std::ranges::any_of(last.passes, [](const Pass& pass) {
                               return pass.contribution && pass.contribution->pending();
                             });
    const bool is_tail =
        is_own && !may_be_used && last.gave_gradient && last.contributed() && rank.size() < usual_ && ends_epoch;
    return is_tail ? std::optional<TailSeen>({Tail::drop, rank.size()}) : std::nullopt;
  }
  if (rank.size() > usual_ && (rank.crosses_epochs() || !survey_.knows_epochs))
    return TailSeen{Tail::leak, rank.size() - usual_};
  if (rank.crosses_epochs()) return TailSeen{rank.size() == usual_ ? Tail::span : Tail::leak, rank.size()};
  if (rank.size() >= usual_ || !ends_epoch || (window.index == 0 && !survey_.knows_epochs)) return std::nullopt;
  return TailSeen{Tail::step, rank.size()};
}

}  // namespace misstep::checker

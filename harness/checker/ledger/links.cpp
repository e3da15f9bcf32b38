// The ledger's arithmetic: how each look at the gradient follows from the one before.

#include <algorithm>
#include <ranges>
#include <set>
#include <utility>

#include "harness/checker/ledger/ledger.h"
#include "harness/support/assert.h"

namespace misstep::checker {
namespace {

/// A communication hook may send the gradient in half precision.
constexpr double kCompressedRounding = 1e-2;
/// A loop that puts back a copy of its gradient made that copy at most two backward passes ago.
constexpr std::size_t kLooksRemembered = 4;

/// Bounds the memory for a loop that clears its gradient and never uses it.
constexpr std::size_t kMostSetAside = 1024;

Composition times(Composition composition, double factor) {
  composition.multiply(factor);
  return composition;
}

}  // namespace

Ledger::Held Ledger::entering(const Rank& rank, const Look& look) {
  Held input = rank.recent.empty() ? Held{} : rank.recent.back();
  if (look.kind != Look::Kind::backward) return input;
  // A pass that failed before its first gradient has added nothing, though no look could show that it was undone.
  if (look.contribution->empty && !look.contribution->completed) return input;
  input.estimate.add(1, look.added, rank.rounding);
  input.finite = input.finite && look.added.finite();
  input.composition.add(look.contribution);
  return input;
}

/// A rank that has had no batch since its last update has cleared its gradient unseen, and only joins the others.
bool Ledger::is_idle(const Rank& rank, const Look& look) {
  return rank.last && rank.last->for_update &&
         (look.kind == Look::Kind::before_clip || look.kind == Look::Kind::update);
}

/// Shows the peers what the rank holds before its next look. False if it has none.
bool Ledger::offer_next(int rank) {
  Rank& own = ranks_[rank];
  while (own.unsolved.empty()) {
    if (!read(rank)) return false;
  }
  const Look& look = own.unsolved.front();
  if (!std::exchange(own.offered, true) && ranks_.size() > 1 && look.follows_collective)
    own.offers.push_back({look.kind, look.collectives, is_idle(own, look) ? Held{} : entering(own, look)});
  return true;
}

/// False at the rank's end, and if that would need the very look that is being solved.
bool Ledger::solve_next(int rank) {
  Rank& own = ranks_[rank];
  if (own.solving || !offer_next(rank)) return false;
  own.solving = true;
  const Look& look = own.unsolved.front();
  const Held input = entering(own, look);
  Held result{look.seen ? Estimate(*look.seen, own.rounding) : input.estimate,
              look.seen ? look.seen->finite() : input.finite, explain(rank, look, input)};
  if (look.contribution && !look.contribution->empty) own.unseen.push_back(look.contribution);
  if (look.for_update) {
    *look.for_update = result.composition;
    result.composition = result.composition.after_update();
    own.unseen.clear();
  }
  own.recent.push_back(std::move(result));
  if (own.recent.size() > kLooksRemembered) own.recent.pop_front();
  own.last = std::move(own.unsolved.front());
  own.unsolved.pop_front();
  ++own.solved;
  own.offered = own.solving = false;
  MISSTEP_ASSERT(own.solved + std::ssize(own.unsolved) == own.looks);
  return true;
}

Composition Ledger::explain(int rank, const Look& look, const Held& input) {
  Rank& own = ranks_[rank];
  const bool finite = look.seen ? look.seen->finite() : input.finite;
  const bool clipped_away = own.last && own.last->clip && own.last->seen->zero() && look.for_update;
  Composition composition = input.composition;
  if (look.clip) {
    composition.clip = look.clip;
    composition.since_clip = 1;
  } else if (look.seen && look.seen->zero() && !clipped_away && look.kind != Look::Kind::reduced) {
    composition = composition.cleared();
    composition.repaired = !input.finite && look.for_update;
    if (input.finite && !own.unseen.empty()) own.set_aside.push_back(input);
    if (own.set_aside.size() > kMostSetAside) own.set_aside.pop_front();
    note_clearing(own, look, composition);
    return composition;
  } else if (look.seen && finite) {
    if (auto linked = find_link(rank, look, input)) return std::move(*linked);
    if (!own.last) return {};  // From before the first batch.
    // A pass that failed may have stored any part of its gradient.
    const bool after_failure = std::ranges::any_of(own.unseen, [](const auto& pass) { return !pass->completed; }) ||
                               (look.contribution && !look.contribution->completed);
    if (input.finite && composition.measured && !after_failure) composition.broken_at = look.batch;
    composition.measured = false;
  }
  composition.repaired = composition.repaired || (!input.finite && finite);
  composition.measured = composition.measured && finite && input.finite;
  return composition;
}

std::optional<Composition> Ledger::find_link(int rank, const Look& look, const Held& input) {
  Rank& own = ranks_[rank];
  const auto factor_from = [&](const Held& held) {
    return held.finite ? held.estimate.factor_to(*look.seen) : std::nullopt;
  };
  const auto put_back = [&](const Held& earlier, double factor) {
    note_clearing(own, look, earlier.composition);
    return times(earlier.composition, factor);
  };
  if (look.kind == Look::Kind::reduced) return as_reduced(rank, look, input, own.rounding);

  const std::optional<double> kept = factor_from(input);
  // Next to a spike a pass's gradient is lost in rounding, and fits whether it was added or not. Then the pass is taken
  // to have done the usual thing: to stay if it completed, and to be undone if it failed.
  if (own.last && own.last->contribution && !own.last->seen && own.recent.size() > 1) {
    const Held& before = own.recent[own.recent.size() - 2];
    if (factor_from(before) == 1 && (kept != 1 || !own.last->contribution->completed)) return put_back(before, 1);
  }
  // Where all ranks have the same data, both fit. Nothing is reduced on the way into a backward pass, as a rule.
  const bool is_local = look.kind == Look::Kind::before_backward || look.kind == Look::Kind::sent;
  if (kept && is_local) return times(input.composition, *kept);
  // So do they next to this rank's spike, where a gradient that stays as it was is far likelier than a plain sum,
  // or than a mean over just the ranks that share the spike.
  auto reduced = as_reduced(rank, look, input, own.rounding);
  const auto drowns = [&](int peer) {
    const Offer* offer = peer != rank ? offer_of(peer, look) : nullptr;
    const double share = offer != nullptr ? offer->held.estimate.slack / input.estimate.slack : 0;
    return share > 0 && share < own.rounding;
  };
  const auto is_spike = [&] {
    return reduced->since_backward == input.composition.since_backward ||
           std::ranges::any_of(std::views::iota(0, static_cast<int>(ranks_.size())), drowns);
  };
  if (reduced && (kept != 1 || !is_spike())) return reduced;
  if (kept) return times(input.composition, *kept);
  if (auto compressed = as_reduced(rank, look, input, kCompressedRounding)) return compressed;
  if (auto gathered = as_kept_elsewhere(own, look, input)) return gathered;
  for (auto earlier = own.recent.rbegin(); earlier != own.recent.rend(); ++earlier) {
    if (const auto factor = factor_from(*earlier)) return put_back(*earlier, *factor);
  }
  return std::nullopt;
}

std::optional<Composition> Ledger::as_kept_elsewhere(Rank& rank, const Look& look, const Held& input) {
  if (!input.finite || (look.kind != Look::Kind::update && look.kind != Look::Kind::before_clip)) return std::nullopt;
  Estimate sum = input.estimate;
  for (auto first = rank.set_aside.rbegin(); first != rank.set_aside.rend(); ++first) {
    const auto factor = sum.add(first->estimate).factor_to(*look.seen);
    if (!factor) continue;
    Composition whole = input.composition;
    std::for_each(rank.set_aside.rbegin(), first + 1, [&](const Held& held) { whole.merge(held.composition); });
    for (const Share& share : whole.shares()) share.of->cleared.reset();
    // A buffer that is not emptied will hold this too at the next update.
    rank.set_aside.push_back(input);
    return times(std::move(whole), *factor);
  }
  return std::nullopt;
}

std::optional<Composition> Ledger::as_reduced(int rank, const Look& look, const Held& own, double rounding) {
  const bool was_sent = look.kind == Look::Kind::reduced;
  const bool may_be = look.follows_collective && ranks_.size() > 1 && look.kind != Look::Kind::sent;
  if (!own.finite || !(was_sent || may_be)) return std::nullopt;
  Held sum = is_idle(ranks_[rank], look) ? Held{} : own;
  int parts = 1;
  for (int peer = 0; peer < std::ssize(ranks_); ++peer) {
    const Offer* offer = peer != rank ? offer_of(peer, look) : nullptr;
    if (peer == rank || (was_sent && offer == nullptr)) continue;
    if (offer == nullptr || !offer->held.finite) return std::nullopt;
    sum.estimate.add(offer->held.estimate);
    sum.composition.merge(offer->held.composition);
    ++parts;
  }
  // A mean of gradients that are each within a clip's limit is within that limit.
  sum.composition.since_clip *= parts;
  sum.estimate.slack *= std::max(rounding / ranks_[rank].rounding, 1.0);
  const auto factor = sum.estimate.factor_to(*look.seen);
  return factor ? std::optional(times(std::move(sum.composition), *factor)) : std::nullopt;
}

/// What the peer put into the collectives that came before `look`.
const Ledger::Offer* Ledger::offer_of(int peer, const Look& look) {
  using Kind = Look::Kind;
  const auto& offers = ranks_[peer].offers;
  for (bool more = offer_next(peer);; more = solve_next(peer) && offer_next(peer)) {
    auto offer = std::ranges::lower_bound(offers, look.collectives, {}, &Offer::collectives);
    // A backward pass and an update with `sent` each have two looks, and the second holds what was reduced.
    const bool wants_second =
        offer != offers.end() && ((look.kind == Kind::backward && offer->kind == Kind::before_backward) ||
                                  (look.kind == Kind::reduced && offer->kind == Kind::sent));
    if (wants_second) ++offer;
    if (offer != offers.end()) {
      const bool matches = look.kind != Kind::reduced || (wants_second && offer->collectives == look.collectives);
      return matches ? &*offer : nullptr;
    }
    if (!more) return nullptr;
  }
}

void Ledger::note_clearing(Rank& rank, const Look& look, const Composition& left) {
  if (rank.unseen.empty()) return;
  std::set<const Contribution*> held;
  for (const Share& share : left.shares()) held.insert(share.of.get());
  std::erase_if(rank.unseen, [&](const std::shared_ptr<Contribution>& pass) {
    if (!held.contains(pass.get())) pass->cleared = {look.batch, look.cleared_at};
    return pass->cleared.has_value();
  });
}

void Ledger::drop_old_offers() {
  std::int64_t needed = INT64_MAX;
  for (const Rank& rank : ranks_) {
    if (!rank.ended || !rank.unsolved.empty())
      needed = std::min(needed, rank.unsolved.empty() ? rank.collectives : rank.unsolved.front().collectives);
  }
  for (Rank& rank : ranks_) {
    while (!rank.offers.empty() && rank.offers.front().collectives < needed) rank.offers.pop_front();
  }
}

}  // namespace misstep::checker

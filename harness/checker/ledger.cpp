#include "harness/checker/ledger.h"

#include <numeric>

#include "harness/checker/sketch.h"

namespace misstep::checker {
namespace {

/// The factors with which a rank's passes are in the gradient that it sent or, alone, held.
struct Chain {
  std::vector<std::vector<double>> factors;
  double stale = 0;
  std::optional<Location> broken;
};

const history::Summary& own_total(const history::Gradient& gradient) {
  return gradient.sent ? *gradient.sent : gradient.held;
}

struct Link {
  double kept;   ///< The factor on what had been accumulated before the pass.
  double added;  ///< The factor on the pass's own gradient.
};

std::optional<Link> find_link(const history::Backward& pass, const history::Summary& next) {
  const auto with = Estimate(pass.before).add(1, pass.added).factor_to(next);
  const auto without = Estimate(pass.before).factor_to(next);
  // Next to a spike a gradient is lost in rounding, and both fit. Then the pass is taken to have done the usual thing.
  if (without && (!with || (*without == 1 && (*with != 1 || !pass.completed)))) return Link{*without, 0};
  return with ? std::optional(Link{*with, *with}) : std::nullopt;
}

/// Walks from the window's end to its start, so that the factors multiply up in one pass.
Chain follow_chain(const Window& window, const RankWindow& rank) {
  Chain chain{.factors = std::vector<std::vector<double>>(rank.batches.size())};
  if (!rank.gradient) return chain;
  const history::Summary* next = &own_total(*rank.gradient);
  double carried = 1;
  for (std::size_t b = rank.batches.size(); b-- > 0;) {
    const std::vector<Pass>& passes = rank.batches[b].passes;
    chain.factors[b].assign(passes.size(), 0);
    for (std::size_t p = passes.size(); p-- > 0 && carried != 0;) {
      if (!passes[p].backward) continue;
      const history::Backward& backward = *passes[p].backward;
      const auto link = find_link(backward, *next);
      if (!link) {
        chain.broken = window.at(rank, rank.batches[b]);
        return chain;
      }
      chain.factors[b][p] = carried * link->added * backward.seed;
      carried *= link->kept;
      next = &backward.before;
    }
  }
  chain.stale = next->zero() ? 0 : carried;
  return chain;
}

Ledger ledger_of(const Window& window, const RankWindow& rank, const std::vector<Chain>& chains) {
  const auto contributes = [&](const RankWindow& other) {
    return rank.gradient->sent ? other.gradient && other.gradient->sent : other.rank == rank.rank;
  };
  Estimate sum;
  for (const RankWindow& other : window.ranks) {
    if (contributes(other)) sum.add(1, own_total(*other.gradient));
  }
  const auto reduction = sum.factor_to(rank.gradient->held);
  if (!reduction) return {.broken = window.at(rank)};

  Ledger ledger;
  for (const RankWindow& other : window.ranks) {
    const Chain& chain = chains[other.rank];
    if (chain.broken) return {.broken = chain.broken};
    const double factor = contributes(other) ? *reduction * rank.end->multiplier : 0;
    for (std::vector<double>& batch : ledger.weights.emplace_back(chain.factors)) {
      for (double& weight : batch) weight *= factor;
    }
    if (chain.stale * factor != 0 && !ledger.stale_rank) ledger.stale_rank = other.rank;
  }
  return ledger;
}

}  // namespace

double Ledger::weight_of(int rank, std::size_t batch) const {
  return std::reduce(weights[rank][batch].begin(), weights[rank][batch].end());
}

std::vector<std::optional<Ledger>> recover_ledgers(const Window& window) {
  std::vector<std::optional<Ledger>> ledgers(window.ranks.size());
  if (!window.complete()) return ledgers;
  std::vector<Chain> chains;
  chains.reserve(window.ranks.size());
  for (const RankWindow& rank : window.ranks) chains.push_back(follow_chain(window, rank));
  for (const RankWindow& rank : window.ranks) {
    // Below this scale the seeds are denormal, and too coarse to tell a weight.
    const bool measurable = rank.gradient->held.finite() && std::isfinite(rank.end->multiplier) && rank.scale() > 1e-30;
    if (measurable) ledgers[rank.rank] = ledger_of(window, rank, chains);
  }
  return ledgers;
}

const history::Summary* opening_gradient(const RankWindow& rank) {
  for (const BatchRecord& batch : rank.batches) {
    for (const Pass& pass : batch.passes) {
      if (pass.backward) return &pass.backward->before;
    }
  }
  return rank.gradient && rank.gradient->sent ? &*rank.gradient->sent : nullptr;
}

}  // namespace misstep::checker

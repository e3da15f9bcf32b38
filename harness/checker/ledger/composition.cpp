#include "harness/checker/ledger/composition.h"

#include <algorithm>
#include <tuple>
#include <utility>

#include "harness/support/assert.h"

namespace misstep::checker {
namespace {

/// Bounds the memory and the work for a loop that never clears its gradient, or never steps.
constexpr std::ptrdiff_t kMostSharesCarried = 1024;

}  // namespace

void Composition::add(std::shared_ptr<Contribution> contribution) {
  if (!log_ || log_->size() != count_ || factor_ == 0) assign(shares());
  log_->push_back({std::move(contribution), 1 / factor_});
  ++count_;
  since_backward = 1;
}

void Composition::multiply(double factor) {
  factor_ *= factor;
  since_clip *= factor;
  since_backward *= factor;
}

void Composition::merge(const Composition& other) {
  std::vector<Share> all = shares();
  std::ranges::move(other.shares(), std::back_inserter(all));
  std::ranges::stable_sort(
      all, {}, [](const Share& share) { return std::tuple(share.of->batch, share.of->rank, share.of->ordinal); });
  std::vector<Share> merged;
  for (Share& share : all) {
    if (!merged.empty() && merged.back().of == share.of) {
      merged.back().factor += share.factor;
    } else {
      merged.push_back(std::move(share));
    }
  }
  assign(std::move(merged));
  measured = measured && other.measured;
  repaired = repaired || other.repaired;
  if (!broken_at) broken_at = other.broken_at;
}

std::vector<Share> Composition::shares() const {
  if (!log_) return {};
  MISSTEP_ASSERT(count_ <= log_->size());
  std::vector<Share> all(log_->begin(), log_->begin() + static_cast<std::ptrdiff_t>(count_));
  for (Share& share : all) share.factor *= factor_;
  return all;
}

Composition Composition::cleared() const {
  Composition rest;
  rest.assign(latest(/*empty=*/true));
  return rest;
}

Composition Composition::after_update() const {
  Composition rest = *this;
  rest.assign(latest(/*empty=*/false));
  rest.measured = measured && std::cmp_less(rest.count_, kMostSharesCarried);
  return rest;
}

void Composition::assign(std::vector<Share> shares) {
  count_ = shares.size();
  log_ = std::make_shared<std::vector<Share>>(std::move(shares));
  factor_ = 1;
}

std::vector<Share> Composition::latest(bool empty) const {
  std::vector<Share> kept = shares();
  std::erase_if(kept, [&](const Share& share) { return share.of->empty != empty; });
  kept.erase(kept.begin(), kept.end() - std::min(std::ssize(kept), kMostSharesCarried));
  return kept;
}

}  // namespace misstep::checker

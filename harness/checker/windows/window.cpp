#include "harness/checker/windows/window.h"

#include <algorithm>
#include <cmath>
#include <tuple>

namespace misstep::checker {

bool disturbs(FaultKind kind) {
  return kind != FaultKind::memory_limit && kind != FaultKind::rank_stall && kind != FaultKind::degenerate_batch &&
         !strikes_metric(kind);
}

std::int64_t poison_in(const history::State& state) {
  return state.weights.nonfinite + state.optimizer.nonfinite + (state.first_moment ? state.first_moment->nonfinite : 0);
}

bool Pass::bad_loss() const { return loss && !std::isfinite(loss->value); }

std::int64_t BatchRecord::units() const { return has_loss() ? loss()->units.value_or(batch.units) : batch.units; }

double BatchRecord::weighted_units() const {
  return has_loss() && loss()->weighted_units ? *loss()->weighted_units : static_cast<double>(units());
}

const history::Loss* BatchRecord::loss() const {
  const auto last =
      std::find_if(passes.rbegin(), passes.rend(), [](const Pass& pass) { return pass.loss.has_value(); });
  return last != passes.rend() ? &*last->loss : nullptr;
}

bool BatchRecord::bad_loss() const { return std::ranges::any_of(passes, &Pass::bad_loss); }

bool BatchRecord::out_of_memory() const {
  return out_of_memory_in_update || std::ranges::any_of(passes, &Pass::out_of_memory);
}

bool BatchRecord::contributed() const {
  return std::ranges::any_of(passes, [](const Pass& pass) { return pass.backward.has_value(); });
}

bool BatchRecord::has_fault(std::initializer_list<FaultKind> kinds) const {
  return std::ranges::find_first_of(faults, kinds, {}, &history::FaultFired::kind) != faults.end();
}

bool BatchRecord::bad_loss_injected() const {
  return has_fault({FaultKind::nan_loss, FaultKind::inf_loss, FaultKind::nan_activation, FaultKind::loss_spike});
}

bool BatchRecord::bad_gradient_injected() const {
  using enum FaultKind;
  return has_fault({nan_loss, nan_activation, grad_overflow, nan_grad, inf_grad, loss_spike});
}

bool BatchRecord::disturbed() const {
  return out_of_memory() || std::ranges::any_of(faults, disturbs, &history::FaultFired::kind);
}

std::string BatchRecord::loss_source() const {
  return has_loss() && loss()->source ? *loss()->source : forward_source();
}

std::string BatchRecord::forward_source() const { return passes.empty() ? "" : passes[0].forward.source.value_or(""); }

double Weights::of(int rank, const BatchRecord& batch) const {
  const auto found = of_batch.find({rank, batch.number()});
  return found != of_batch.end() ? found->second.weight : 0;
}

double Weights::of(const Pass& pass) const {
  const auto found = of_pass.find(pass.contribution.get());
  return found != of_pass.end() ? found->second : 0;
}

double Weights::total() const {
  double sum = 0;
  for (const auto& [batch, entry] : of_batch) sum += entry.weight;
  return sum;
}

bool Weights::has_gradient() const {
  return std::ranges::any_of(of_batch, [](const auto& entry) { return !entry.second.empty; });
}

bool RankWindow::out_of_memory() const {
  return out_of_memory_in_update || std::ranges::any_of(batches, &BatchRecord::out_of_memory);
}

bool RankWindow::crosses_epochs() const {
  return !batches.empty() && batches.front().batch.epoch != batches.back().batch.epoch;
}

const Pass* RankWindow::outlasted_clear() const {
  for (const BatchRecord& batch : batches) {
    for (const Pass& pass : batch.passes) {
      if (pass.backward && pass.backward->outlasted_clear.value_or(false)) return &pass;
    }
  }
  return nullptr;
}

const history::Summary* RankWindow::opening_gradient(std::size_t from) const {
  for (std::size_t b = from; b < batches.size(); ++b) {
    for (const Pass& pass : batches[b].passes) {
      if (pass.backward) return &pass.backward->before;
    }
  }
  return gradient && gradient->sent ? &*gradient->sent : nullptr;
}

double RankWindow::unclipped_norm() const {
  const Composition& composition = weights.composition;
  return (composition.clip ? composition.clip->before.norm * composition.since_clip : gradient->held.norm) *
         end->multiplier;
}

std::optional<double> RankWindow::clip_limit() const {
  const Composition& composition = weights.composition;
  if (!end) return std::nullopt;
  if (!composition.clip) return end->clip < 1 ? std::optional(applied_norm()) : std::nullopt;
  if (!std::isfinite(composition.clip->limit.value_or(HUGE_VAL))) return std::nullopt;
  return *composition.clip->limit * composition.since_clip * end->multiplier;
}

const BatchRecord* RankWindow::find(std::int64_t batch) const {
  const auto found = std::ranges::lower_bound(batches, batch, {}, &BatchRecord::number);
  return found != batches.end() && found->number() == batch ? &*found : nullptr;
}

bool Window::complete() const { return std::ranges::all_of(ranks, &RankWindow::closed); }

bool Window::troubled() const {
  return std::ranges::any_of(ranks, [](const RankWindow& rank) {
    return rank.out_of_memory_in_update || std::ranges::any_of(rank.batches, &BatchRecord::troubled);
  });
}

bool Window::in_step() const {
  const auto extent = [&](const RankWindow& rank) {
    return std::tuple(at_start(rank).batch, at(rank).batch, rank.collectives);
  };
  return std::ranges::all_of(ranks, [&](const RankWindow& rank) { return extent(rank) == extent(ranks[0]); });
}

bool Window::poisoned_before() const { return std::ranges::any_of(ranks, &RankWindow::poisoned_before); }

bool Window::poisoned_after() const { return std::ranges::any_of(ranks, &RankWindow::poisoned_after); }

Location Window::at(const RankWindow& rank) const {
  return rank.batches.empty() ? Location{rank.rank, index} : at(rank, rank.batches.back());
}

Location Window::at_culprit(const RankWindow& rank) const {
  using enum FaultKind;
  std::optional<Location> first;
  for (const RankWindow& other : ranks) {
    for (const BatchRecord& batch : other.batches) {
      const bool guilty = batch.bad_gradient || batch.has_fault({nan_grad, inf_grad, nan_activation});
      if (guilty && (!first || batch.number() < first->batch)) first = at(other, batch);
    }
  }
  if (first) return *first;
  const auto bad_loss = std::ranges::find_if(rank.batches, &BatchRecord::bad_loss);
  return bad_loss != rank.batches.end() ? at(rank, *bad_loss) : first_trouble().value_or(at(rank));
}

std::optional<Location> Window::first_trouble() const {
  // One rank's fault may spoil the same batch on the others.
  std::optional<std::tuple<std::int64_t, bool, int>> first;
  for (const RankWindow& rank : ranks) {
    const auto batch = std::ranges::find_if(rank.batches, &BatchRecord::troubled);
    if (batch == rank.batches.end()) continue;
    const std::tuple order(batch->number(), !batch->disturbed(), rank.rank);
    first = std::min(first.value_or(order), order);
  }
  return first ? std::optional(Location{std::get<2>(*first), index, std::get<0>(*first)}) : std::nullopt;
}

std::string Window::loss_source(const Location& where) const {
  const BatchRecord* batch = where.batch ? ranks[where.rank.value_or(0)].find(*where.batch) : nullptr;
  return batch != nullptr ? batch->loss_source() : "";
}

}  // namespace misstep::checker

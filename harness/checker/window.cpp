#include "harness/checker/window.h"

#include <algorithm>
#include <cmath>

namespace misstep::checker {

using enum FaultKind;

bool Pass::bad_loss() const { return loss && !std::isfinite(loss->value); }

bool BatchRecord::has_loss() const {
  return std::ranges::any_of(passes, [](const Pass& pass) { return pass.loss.has_value(); });
}

bool BatchRecord::bad_loss() const { return std::ranges::any_of(passes, &Pass::bad_loss); }

bool BatchRecord::bad_gradient() const {
  return std::ranges::any_of(passes,
                             [](const Pass& pass) { return pass.ran_backward() && !pass.backward->added.finite(); });
}

bool BatchRecord::has_fault(std::initializer_list<FaultKind> kinds) const {
  return std::ranges::find_first_of(faults, kinds) != faults.end();
}

bool BatchRecord::bad_loss_injected() const { return has_fault({nan_loss, inf_loss, nan_activation}); }

bool BatchRecord::bad_gradient_injected() const {
  return has_fault({nan_loss, nan_activation, grad_overflow, nan_grad, inf_grad});
}

bool RankWindow::applied() const {
  const auto moment = [](const history::State& state) { return state.first_moment ? state.first_moment->digest : ""; };
  return after().weights.digest != before.weights.digest || after().optimizer.digest != before.optimizer.digest ||
         moment(after()) != moment(before);
}

bool RankWindow::out_of_memory() const {
  return out_of_memory_in_update || std::ranges::any_of(batches, [](const BatchRecord& batch) {
           return std::ranges::any_of(batch.passes, &Pass::out_of_memory);
         });
}

bool is_poisoned(const history::State& state) {
  return !state.weights.finite() || !state.optimizer.finite() || !std::isfinite(state.scale) ||
         (state.first_moment && !state.first_moment->finite());
}

bool Window::complete() const {
  return std::ranges::all_of(ranks, [](const RankWindow& rank) { return rank.end.has_value(); });
}

bool Window::poisoned_before() const {
  return std::ranges::any_of(ranks, [](const RankWindow& rank) { return is_poisoned(rank.before); });
}

bool Window::poisoned_after() const {
  return std::ranges::any_of(ranks, [](const RankWindow& rank) { return is_poisoned(rank.after()); });
}

Location Window::at(const RankWindow& rank) const {
  return rank.batches.empty() ? Location{rank.rank, index} : at(rank, rank.batches.back());
}

Location Window::at_culprit(const RankWindow& rank) const {
  std::optional<Location> first;
  for (const RankWindow& other : ranks) {
    for (const BatchRecord& batch : other.batches) {
      const bool guilty = batch.bad_gradient() || batch.has_fault({nan_grad, inf_grad, nan_activation});
      if (guilty && (!first || batch.number() < first->batch)) first = at(other, batch);
    }
  }
  if (first) return *first;
  const auto bad_loss = std::ranges::find_if(rank.batches, &BatchRecord::bad_loss);
  return bad_loss != rank.batches.end() ? at(rank, *bad_loss) : at(rank);
}

}  // namespace misstep::checker

#include "harness/engine/compare/updates.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "harness/checker/run_end.h"

namespace misstep::compare {
namespace {

bool changes_a_value(FaultKind kind) {
  using enum FaultKind;
  return kind == nan_loss || kind == nan_activation || kind == grad_overflow || kind == nan_grad || kind == inf_grad ||
         kind == rank_drift || kind == degenerate_batch;
}

void take_measurements(const checker::Window& window, Update& update) {
  const checker::RankWindow& first = window.ranks.front();
  for (const checker::RankWindow& rank : window.ranks) {
    for (const checker::BatchRecord& batch : rank.batches) update.data.push_back(batch.batch.data);
  }
  update.gradient = times(first.gradient->held, first.end->multiplier * first.end->clip);
  update.clip = first.end->clip;
  update.lr = first.end->lr;
  update.after = first.after();
}

}  // namespace

bool Update::finite() const { return after.weights.finite() && after.optimizer.finite(); }

UpdateReader::UpdateReader(const Subject& subject)
    : history_(history::History::from_file(subject.history)),
      windows_(history_, subject.scenario, checker::find_run_end(history_, subject.scenario.trainer.ranks)) {
  subject.result.windows.for_each([&](const WindowRow& row) { rows_.push_back(row); });
}

std::optional<Update> UpdateReader::next() {
  Update update;
  while (const std::optional<checker::Window> window = windows_.next()) {
    const auto& start = windows_.first_rank().start();
    if (!state_ && start) state_ = start->state;
    for (const checker::RankWindow& rank : window->ranks) {
      for (const history::FaultFired& fault : rank.faults) {
        if (changes_a_value(fault.kind)) update.faults.insert(fault.kind);
      }
    }
    const auto found = std::ranges::lower_bound(rows_, window->index, {}, &WindowRow::index);
    const bool has_row = found != rows_.end() && found->index == window->index;
    if (!window->ranks.front().applied()) {
      if (has_row && !update.skipped) update.skipped = *found;
      continue;
    }
    update.row = has_row ? *found : WindowRow{{.index = window->index, .applied = true}};
    take_measurements(*window, update);
    update.before = *std::exchange(state_, update.after);
    return update;
  }
  left_over_ = update.skipped;
  return std::nullopt;
}

std::int64_t UpdateReader::parameters() const {
  const auto& start = windows_.first_rank().start();
  return start ? start->parameters : 0;
}

double distance(const history::Sketch& a, const history::Sketch& b) {
  double squares = 0;
  for (std::size_t i = 0; i < a.size(); ++i) squares += (a[i] - b[i]) * (a[i] - b[i]);
  return std::sqrt(squares);
}

history::Summary times(history::Summary summary, double factor) {
  for (double& element : summary.sketch) element *= factor;
  summary.norm *= std::abs(factor);
  return summary;
}

history::Summary change(const history::Summary& before, const history::Summary& after) {
  history::Summary step{.norm = distance(before.sketch, after.sketch)};
  for (std::size_t i = 0; i < step.sketch.size(); ++i) step.sketch[i] = after.sketch[i] - before.sketch[i];
  return step;
}

}  // namespace misstep::compare

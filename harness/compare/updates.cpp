#include "harness/compare/updates.h"

#include <algorithm>
#include <cmath>
#include <iterator>
#include <utility>

#include "harness/checker/run_end.h"
#include "harness/checker/windows/survey.h"
#include "harness/checker/windows/window_reader.h"

namespace misstep::compare {
namespace {

bool changes_a_value(FaultKind kind) {
  using enum FaultKind;
  return kind == nan_loss || kind == nan_activation || makes_spike(kind) || kind == nan_grad || kind == inf_grad ||
         kind == rank_drift || kind == degenerate_batch;
}

/// One optimizer's. Reports number the windows of the first.
class OptimizerUpdates : public UpdateReader {
 public:
  OptimizerUpdates(const std::vector<WindowRow>& rows, const history::History& history, const checker::RunEnd& end,
                   checker::Reading reading, bool is_first)
      : windows_(history, end, std::move(reading)) {
    (is_first ? rows_ : rows_of_first_) = rows;
  }

 private:
  std::optional<Seen> next_window() override {
    const std::optional<checker::Window> window = windows_.next();
    if (!start_) start_ = windows_.first_rank().start();
    if (!window) return std::nullopt;
    const checker::RankWindow& first = window->ranks.front();
    const auto shown = std::ranges::lower_bound(rows_of_first_, window->at(first).batch.value_or(0), {},
                                                [](const WindowRow& row) { return row.batches.back().batch; });
    Seen seen{shown != rows_of_first_.end() ? shown->index : window->index};
    for (const checker::RankWindow& rank : window->ranks) {
      for (const history::FaultFired& fault : rank.faults) seen.faults.push_back(fault.kind);
      for (const checker::BatchRecord& batch : rank.batches) seen.data.push_back(batch.batch.data);
    }
    if (first.applied) {
      seen.held = first.gradient->held;
      seen.end = first.end;
    }
    return seen;
  }

  checker::WindowReader windows_;
  std::vector<WindowRow> rows_of_first_;
};

}  // namespace

bool Update::finite() const { return after.weights.finite() && after.optimizer.finite(); }

std::optional<Update> UpdateReader::next() {
  Update update;
  while (std::optional<Seen> seen = next_window()) {
    std::ranges::copy_if(seen->faults, std::inserter(update.faults, update.faults.end()), changes_a_value);
    const auto found = std::ranges::lower_bound(rows_, seen->index, {}, &WindowRow::index);
    const bool has_row = found != rows_.end() && found->index == seen->index;
    if (!seen->end) {
      if (has_row && !update.skipped) update.skipped = *found;
      continue;
    }
    update.row = has_row ? *found : WindowRow{{.index = seen->index, .applied = true}};
    update.data = std::move(seen->data);
    update.gradient = times(seen->held, seen->end->multiplier * seen->end->clip);
    update.clip = seen->end->clip;
    update.lr = seen->end->lr;
    update.before = state_.value_or(start_->state);
    state_ = update.after = seen->end->state;
    return update;
  }
  left_over_ = update.skipped;
  return std::nullopt;
}

std::vector<WindowRow> distinct_rows(const Subject& subject) {
  std::vector<WindowRow> rows;
  subject.result.windows.for_each([&](const WindowRow& row) { rows.push_back(row); });
  if (!subject.scenario.program || rows.empty() || !std::filesystem::exists(subject.history)) return rows;
  const auto history = history::History::from_file(subject.history);
  if (history.ranks() == 1) return rows;
  const checker::Survey survey =
      checker::survey_run(history, checker::find_run_end(history, history.ranks()), {}, nullptr);
  const double sharing = static_cast<double>(history.ranks()) / survey.replicas();
  for (WindowRow& row : rows) {
    const auto repeats = [&](const BatchResult& batch) { return survey.repeats_data(batch.rank); };
    if (std::ranges::all_of(row.batches, repeats)) continue;
    std::erase_if(row.batches, repeats);
    for (BatchResult& batch : row.batches)
      batch.weight = batch.weight ? std::optional(*batch.weight * sharing) : std::nullopt;
  }
  return rows;
}

std::vector<std::unique_ptr<UpdateReader>> read_updates(const Subject& subject) {
  std::vector<std::unique_ptr<UpdateReader>> readers;
  const auto history = history::History::from_file(subject.history);
  const checker::RunEnd end = checker::find_run_end(history, history.ranks());
  const std::vector<WindowRow> rows = distinct_rows(subject);
  const auto add = [&](checker::Reading reading) {
    readers.push_back(std::make_unique<OptimizerUpdates>(rows, history, end, std::move(reading), readers.empty()));
  };
  if (!subject.scenario.program) {
    add({});
    return readers;
  }
  const history::History* clean_run = history.run(history::Role::clean);
  const auto clean = clean_run != nullptr
                         ? std::optional(checker::survey_run(
                               *clean_run, checker::find_run_end(*clean_run, clean_run->ranks()), {}, nullptr))
                         : std::nullopt;
  const checker::Survey survey = checker::survey_run(history, end, {}, clean ? &*clean : nullptr);
  for (const auto& [optimizer, size] : survey.usual_size) add(survey.reading(optimizer));
  return readers;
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

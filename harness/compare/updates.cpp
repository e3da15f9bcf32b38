#include "harness/compare/updates.h"

#include <algorithm>
#include <cmath>
#include <iterator>
#include <utility>

#include "harness/checker/run_end.h"
#include "harness/checker/script/course.h"
#include "harness/checker/window_reader.h"

namespace misstep::compare {
namespace {

bool changes_a_value(FaultKind kind) {
  using enum FaultKind;
  return kind == nan_loss || kind == nan_activation || kind == grad_overflow || kind == nan_grad || kind == inf_grad ||
         kind == rank_drift || kind == degenerate_batch;
}

std::vector<WindowRow> rows_of(const Result& result) {
  std::vector<WindowRow> rows;
  result.windows.for_each([&](const WindowRow& row) { rows.push_back(row); });
  return rows;
}

class BuiltInUpdates : public UpdateReader {
 public:
  explicit BuiltInUpdates(const Subject& subject)
      : history_(history::History::from_file(subject.history)),
        windows_(history_, subject.scenario, checker::find_run_end(history_, subject.scenario.trainer.ranks)) {
    rows_ = rows_of(subject.result);
  }

 private:
  std::optional<Seen> next_window() override {
    const std::optional<checker::Window> window = windows_.next();
    if (!start_) start_ = windows_.first_rank().start();
    if (!window) return std::nullopt;
    Seen seen{window->index};
    for (const checker::RankWindow& rank : window->ranks) {
      for (const history::FaultFired& fault : rank.faults) seen.faults.push_back(fault.kind);
      for (const checker::BatchRecord& batch : rank.batches) seen.data.push_back(batch.batch.data);
    }
    if (const checker::RankWindow& first = window->ranks.front(); first.applied()) {
      seen.held = first.gradient->held;
      seen.end = first.end;
    }
    return seen;
  }

  history::History history_;
  checker::WindowReader windows_;
};

class ProgramUpdates : public UpdateReader {
 public:
  using Study = checker::script::Study;

  ProgramUpdates(const Result& result, std::shared_ptr<const Study> study, const checker::script::Course& course)
      : study_(std::move(study)), course_(course) {
    start_ = course.lane->start;
    if (&course == study_->main()) rows_ = rows_of(result);
  }

 private:
  std::optional<Seen> next_window() override {
    if (next_ == course_.spans.size()) return std::nullopt;
    const checker::script::Span& span = course_.spans[next_++];
    // Reports number the windows of the first optimizer.
    const checker::script::Span* shown = &course_ == study_->main() ? &span : study_->main()->span_of(span.last);
    Seen seen{(shown != nullptr ? shown : &span)->index};
    for (const checker::script::RankTrace& rank : study_->trace.ranks) {
      for (std::int64_t number = span.first; number <= span.last && rank.find(number) != nullptr; ++number) {
        std::ranges::copy(rank.find(number)->faults, std::back_inserter(seen.faults));
        seen.data.push_back(rank.find(number)->batch.data);
      }
    }
    if (span.applied()) {
      seen.held = span.update->gradient.held;
      seen.end = span.update->end;
    }
    return seen;
  }

  std::shared_ptr<const Study> study_;
  const checker::script::Course& course_;
  std::size_t next_ = 0;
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

std::vector<std::unique_ptr<UpdateReader>> read_updates(const Subject& subject) {
  std::vector<std::unique_ptr<UpdateReader>> readers;
  if (!subject.scenario.program) {
    readers.push_back(std::make_unique<BuiltInUpdates>(subject));
    return readers;
  }
  const auto history = history::History::from_file(subject.history);
  const auto study = std::make_shared<const checker::script::Study>(history, history.ranks());
  for (const checker::script::Course& course : study->courses) {
    if (course.rank == 0) readers.push_back(std::make_unique<ProgramUpdates>(subject.result, study, course));
  }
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

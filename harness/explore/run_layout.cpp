#include "harness/explore/run_layout.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <utility>

#include "harness/scenario/validation.h"
#include "trainer/timetable.h"

namespace misstep::explore {
namespace {

/// Keeps the work for one case bounded, however long the run is.
constexpr std::size_t kMostWindows = 20000;
/// Past the first epoch and the first save of a run that was cut short: room for a streak and the recovery from it.
constexpr std::int64_t kWindowsOfCutRun = 16;
/// Up to so many batches are no longer to write as a list than as a range.
constexpr std::size_t kLongestPlainList = 3;

void learn_patience(const Policy& policy, RunLayout& layout) {
  if (!policy.patience) return;
  layout.patience = policy.patience->limit;
  layout.patience_counts_losses = policy.patience->counts == PatiencePolicy::Counts::loss;
}

}  // namespace

bool RunLayout::admits(std::span<const Fault> faults) const {
  if (!program) return true;
  const auto killing = std::ranges::find_if(faults, relaunches, &Fault::kind);
  const bool restarts = killing != faults.end();
  std::int64_t last_saved = -1;
  for (const Span& window : windows) {
    if (restarts && window.saves && window.last < killing->batch.highest()) last_saved = window.last;
  }
  return std::ranges::all_of(faults, [&](const Fault& fault) {
    using enum FaultKind;
    const std::int64_t first = fault.batch.listed.empty() ? fault.batch.from : std::ranges::min(fault.batch.listed);
    if (strikes_metric(fault.kind) && !fault.batch.endless()) return false;  // No evaluation may follow it.
    if (restarts && (!resumes_from || first < *resumes_from)) return false;
    // A resumed program numbers its batches anew, so it cannot meet a fault where the unbroken run does.
    const bool is_endless = fault.batch.listed.empty() && !fault.batch.to;
    if (restarts && &fault != &*killing && (is_endless || fault.batch.highest() > last_saved)) return false;
    // No DDP module can go on from a backward pass that failed halfway.
    if (ranks > 1 && (fault.kind == memory_limit || fault.phase == Phase::backward)) return false;
    constexpr std::array kUnanswerable{rank_drift, rank_short, rank_kill, degenerate_batch};
    return !fault.after_reduce && std::ranges::count(kUnanswerable, fault.kind) == 0;
  });
}

std::size_t RunLayout::window_of(std::int64_t batch) const {
  const auto found = std::ranges::lower_bound(windows, batch, {}, &Span::last);
  return std::min<std::size_t>(found - windows.begin(), windows.size() - 1);
}

std::vector<std::int64_t> RunLayout::batches_in(const Selection& selection) const {
  std::vector<std::int64_t> batches;
  for (std::int64_t batch = 0; batch <= windows.back().last; ++batch) {
    if (selection.contains(batch)) batches.push_back(batch);
  }
  return batches;
}

RunLayout planned_layout(const Scenario& scenario) {
  const Policy& policy = scenario.trainer;
  const Workload& workload = scenario.workload;
  RunLayout layout{
      .ranks = policy.ranks, .modules = module_names(workload), .evaluates = !workload.data || workload.holdout > 0};
  if (policy.precision == Precision::fp16 && policy.scaler) layout.scale = policy.scaler->initial;
  learn_patience(policy, layout);

  const Timetable timetable(policy, workload.samples, workload.batch_size, workload.epochs);
  for (std::int64_t first = 0; first < timetable.batches() && layout.windows.size() < kMostWindows;) {
    const Window window = timetable.window_from(first);
    const std::int64_t count = layout.scale ? std::ssize(layout.windows) + 1 - policy.scaler->delay : 0;
    layout.windows.push_back(
        {.first = first,
         .last = window.end - 1,
         .tail = window.end - first != policy.accumulation,
         .later_epoch = timetable.epoch_of(first) > 0,
         .grows = count > 0 && count % policy.scaler->interval == 0,
         .saves = (std::ssize(layout.windows) + 1) % policy.checkpoint.value_or(CheckpointPolicy{}).every == 0});
    first = window.end;
  }
  return layout;
}

RunLayout measured_layout(const Scenario& scenario, const Result& clean, const checker::CleanRun& loop) {
  RunLayout layout{.ranks = loop.ranks,
                   .program = true,
                   .evaluates = loop.evaluations.metrics.size() > 1 && !std::isnan(loop.evaluations.metrics[1].value),
                   .resumes_from = std::nullopt};
  if (!scenario.program.resume.empty() && !loop.saves.empty()) layout.resumes_from = loop.saves.front() + 1;
  if (scenario.program.declares("patience")) learn_patience(scenario.trainer, layout);
  // Where a long program's clean run is cut depends on the clock, and the cases must not.
  const std::int64_t reach =
      std::max(loop.epoch.value_or(0), layout.resumes_from.value_or(0)) + kWindowsOfCutRun * loop.window;
  const std::int64_t end = clean.cut ? std::min(clean.batches_run - 1, reach) : clean.batches_run;
  double scale = 1;
  clean.windows.for_each([&](const WindowRow& row) {
    if (row.batches.empty() || layout.windows.size() == kMostWindows) return;
    const auto [first, last] = std::ranges::minmax(row.batches, {}, &BatchResult::batch);
    if (!layout.windows.empty() && last.batch >= end) return;
    if (!layout.windows.empty()) layout.windows.back().grows = row.scale > scale;
    scale = row.scale;
    if (loop.has_scaler && !layout.scale) layout.scale = scale;
    const auto is_inside = [&](std::int64_t batch) { return batch >= first.batch && batch <= last.batch; };
    layout.windows.push_back({.first = first.batch,
                              .last = last.batch,
                              .tail = last.batch - first.batch + 1 != loop.window,
                              .later_epoch = loop.epoch && first.batch >= *loop.epoch,
                              .saves = std::ranges::any_of(loop.saves, is_inside)});
  });
  return layout;
}

Selection selection_of(std::vector<std::int64_t> batches) {
  const bool is_range =
      batches.size() > kLongestPlainList && batches.back() - batches.front() + 1 == std::ssize(batches);
  return is_range ? Selection{.from = batches.front(), .to = batches.back()} : Selection{std::move(batches)};
}

Fault moved(Fault fault, const RunLayout& from, const RunLayout& to) {
  const auto move_batch = [&](std::int64_t& batch) {
    const std::size_t index = from.window_of(batch);
    const Span& old = from.windows[index];
    const Span& now = to.windows[std::min(index, to.windows.size() - 1)];
    batch = batch == old.last && batch > old.first ? now.last : std::min(now.first + batch - old.first, now.last);
  };
  const auto tidy = [](std::vector<std::int64_t>& numbers) {
    std::ranges::sort(numbers);
    numbers.erase(std::unique(numbers.begin(), numbers.end()), numbers.end());
  };
  std::ranges::for_each(fault.batch.listed, move_batch);
  tidy(fault.batch.listed);
  move_batch(fault.batch.from);
  if (fault.batch.to) move_batch(*fault.batch.to);

  for (std::int64_t& rank : fault.rank.listed) rank = std::min<std::int64_t>(rank, to.ranks - 1);
  tidy(fault.rank.listed);
  if (to.ranks == 1) fault.rank = {};
  return fault;
}

}  // namespace misstep::explore

#include "harness/engine/subjects/program/budget.h"

#include <algorithm>

namespace misstep::engine::program {
namespace {

// After a fault: the window itself and three more, to recover in. A scale that lasts may need as many again to fall.
constexpr std::int64_t kWindowsAfterFault = 4;
constexpr std::int64_t kLeastBatchesAfterFault = 6;
// A fault that never ends goes on past any usual patience, as far as that much work allows.
constexpr std::int64_t kEndlessBatches = 128;
constexpr std::int64_t kEndlessWindows = 32;
constexpr std::int64_t kLeastEndlessBatches = 12;
constexpr double kEndlessWork = 5;
/// Skipped batches may make a run longer than the clean one: twice as long, and this many more.
constexpr std::int64_t kSpareBatches = 16;
/// A case that has cost this much ends as soon as its loop has recovered, or has stepped on with poisoned weights.
constexpr double kWorkOfCase = 2;

bool needs_whole_run(const Fault& fault) { return relaunches(fault.kind) || strikes_metric(fault.kind); }

}  // namespace

bool passes(const Fault& fault) { return !fault.batch.endless() && !fault.lasting && !needs_whole_run(fault); }

Budget whole_run(const checker::CleanRun& loop) { return {.batches = 2 * loop.batches + kSpareBatches}; }

Budget budget_for(const Scenario& scenario, RunAs run_as, const checker::CleanRun& loop) {
  if (scenario.program.batches) return {.batches = *scenario.program.batches};
  const std::int64_t window = loop.window;
  Budget budget{.batches = run_as == RunAs::scenario && !loop.end.cut ? whole_run(loop).batches : 0};
  const auto at_least = [&](std::int64_t batches) { budget.least_batches = std::max(budget.least_batches, batches); };
  for (const Fault& fault : scenario.faults) {
    at_least(fault.batch.highest() +
             std::max((fault.lasting ? 2 : 1) * kWindowsAfterFault * window + 1, kLeastBatchesAfterFault));
    if (needs_whole_run(fault)) at_least(loop.batches + 1);
    if (!fault.batch.endless()) continue;
    // One window past the one in which a declared patience runs out.
    const std::int64_t patience =
        scenario.program.declares("patience") && scenario.trainer.patience ? scenario.trainer.patience->limit + 2 : 0;
    at_least(fault.batch.from + std::max(patience * window, kLeastEndlessBatches));
    budget.batches = std::max(budget.batches, fault.batch.from + std::max(kEndlessBatches, kEndlessWindows * window));
    budget.work = kEndlessWork;
  }
  budget.batches = std::max(budget.batches, budget.least_batches);
  // Each rank decides for itself, and after a fault they may see different things.
  if (run_as == RunAs::scenario || loop.ranks > 1 || !std::ranges::all_of(scenario.faults, passes)) return budget;
  for (const Fault& fault : scenario.faults)
    budget.settled_from = std::max(budget.settled_from.value_or(0), fault.batch.highest() + window);
  budget.least_batches = 0;
  budget.work = kWorkOfCase;
  return budget;
}

}  // namespace misstep::engine::program

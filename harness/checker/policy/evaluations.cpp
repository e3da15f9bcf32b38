#include "harness/checker/policy/evaluations.h"

#include <algorithm>
#include <utility>

namespace misstep::checker {
namespace {

constexpr std::size_t kMostEvaluations = 4096;

}  // namespace

std::int64_t Evaluations::saves_after(std::int64_t evaluation, const std::string& site) const {
  const auto after = std::ranges::equal_range(
      saves, evaluation, {}, [](const history::Checkpoint& save) { return save.weights->evaluations; });
  return std::ranges::count_if(after, [&](const history::Checkpoint& save) { return save.weights->site == site; });
}

Evaluations evaluations_of(const history::History& run) {
  using namespace history;
  Evaluations all;
  for (int rank = 0; rank < run.ranks(); ++rank) {
    std::vector<Checkpoint> saves = first_of<Checkpoint>(run.stream(rank), kMostEvaluations);
    std::erase_if(saves, [](const Checkpoint& save) { return !save.weights; });
    if (!saves.empty() && all.saving_ranks++ == 0) {
      all.saves = std::move(saves);
      all.saving_rank = rank;
    }
    std::vector<Metric> metrics = first_of<Metric>(run.stream(rank), kMostEvaluations);
    if (metrics.empty()) continue;
    if (!all.metrics.empty()) {
      all.differ_by_rank |= metrics[0].value != all.metrics[0].value;
      continue;
    }
    all.metrics = std::move(metrics);
    const std::vector<FaultFired> faults = first_of<FaultFired>(run.stream(rank), kMostEvaluations);
    const auto struck = std::ranges::find_if(faults, strikes_metric, &FaultFired::kind);
    if (struck == faults.end()) continue;
    all.first_struck =
        std::ranges::lower_bound(all.metrics, struck->batch, {}, &Metric::batch) - all.metrics.begin() + 1;
  }
  return all;
}

}  // namespace misstep::checker

#include "harness/checker/windows/survey.h"

#include <algorithm>
#include <utility>

#include "harness/support/overloaded.h"

namespace misstep::checker {
namespace {

/// An injected spike has a norm near 2^40 times the gradient's, and a healthy gradient's is far below this.
constexpr double kSpikeNorm = 1e4;
/// A `loss_spike` is far smaller. It has got through if the update is so many times the largest before it.
constexpr double kSpikeOverLargest = 4;

/// The distances between one optimizer's updates.
class Spacing {
 public:
  void add_update(std::int64_t batch, std::int64_t first_of_epoch) {
    if (batch == previous_) return;
    const std::int64_t plain = batch - previous_;
    if (++updates_ == 1) first_ = plain;
    like_first_ += plain == first_ ? 1 : 0;
    starts_alike_ = updates_ == 2 ? plain == first_ : starts_alike_;
    ++within_epochs_[std::min(plain, batch - first_of_epoch + 1)];
    previous_ = batch;
  }

  [[nodiscard]] bool any() const { return updates_ > 0; }

  /// Unless the distances are all alike, an epoch's start counts as an update, so that a tail that is dropped or leaks
  /// adds nothing to the next window. Of the commonest, it is the largest.
  [[nodiscard]] std::int64_t usual() const {
    if (updates_ > 2 && starts_alike_ && like_first_ + 1 >= updates_) return std::max<std::int64_t>(first_, 1);
    const auto best = std::ranges::max_element(within_epochs_, {},
                                               [](const auto& entry) { return std::pair(entry.second, entry.first); });
    return best != within_epochs_.end() ? std::max<std::int64_t>(best->first, 1) : 1;
  }

 private:
  std::int64_t previous_ = -1;
  std::int64_t updates_ = 0;
  std::int64_t first_ = 0;
  std::int64_t like_first_ = 0;
  bool starts_alike_ = false;
  std::map<std::int64_t, std::int64_t> within_epochs_;
};

struct Surveyed {
  Spacing spacing;
  std::int64_t poison_at_start = 0;
  std::string weights;
  double norm = 0;
  double largest_norm = 0;  ///< That was applied.
  std::optional<std::int64_t> poisoned_after;
};

void lower(std::optional<std::int64_t>& bound, std::optional<std::int64_t> batch) {
  if (batch) bound = std::min(bound.value_or(*batch), *batch);
}

std::map<std::int64_t, Surveyed> survey_rank(history::Stream stream, const RunEnd& end,
                                             const std::vector<Fault>& faults, Survey& survey) {
  using namespace history;
  std::optional<std::int64_t> first_spike;
  for (const Fault& fault : faults) {
    if (makes_spike(fault.kind)) lower(first_spike, fault.batch.lowest());
  }
  Survey::Rank& rank = survey.ranks.emplace_back();
  std::map<std::int64_t, Surveyed> optimizers;
  Batch batch{.batch = -1};
  std::int64_t first_of_epoch = 0;
  std::int64_t collectives = 0;
  std::int64_t metrics_struck = 0;
  const bool loss_spiked = std::ranges::count(faults, FaultKind::loss_spike, &Fault::kind) > 0;
  const auto note_trouble = [&](std::int64_t number, bool is_fault) {
    survey.last_trouble = std::max(survey.last_trouble.value_or(number), number);
    if (!is_fault) return;
    lower(survey.first_fault, number);
    survey.last_fault = std::max(survey.last_fault.value_or(number), number);
  };
  const auto visitor = Overloaded{
      [&](const Start& start) {
        optimizers[start.lane.value_or(0)] = {.poison_at_start = poison_in(start.state),
                                              .weights = start.state.weights.digest};
      },
      [&](const Batch& begun) {
        if (begun.epoch != batch.epoch) first_of_epoch = begun.batch;
        batch = begun;
        ++rank.batches;
        if (survey.ranks.size() == 1) survey.knows_epochs = begun.epoch.has_value();
      },
      [&](const Gradient& gradient) {
        Surveyed& optimizer = optimizers[gradient.lane.value_or(0)];
        optimizer.spacing.add_update(batch.batch, first_of_epoch);
        optimizer.norm = gradient.held.norm;
      },
      [&](const WindowEnd& window) {
        Surveyed& optimizer = optimizers[window.lane.value_or(0)];
        const bool moved = std::exchange(optimizer.weights, window.state.weights.digest) != window.state.weights.digest;
        const double norm = moved ? optimizer.norm * window.multiplier * window.clip : 0;
        const double spike =
            loss_spiked ? std::min(kSpikeOverLargest * optimizer.largest_norm, kSpikeNorm) : kSpikeNorm;
        if (first_spike && batch.batch >= first_spike && norm > spike) lower(survey.harmed_after, batch.batch);
        optimizer.largest_norm = std::max(optimizer.largest_norm, norm);
        if (poison_in(window.state) > optimizer.poison_at_start) return lower(optimizer.poisoned_after, batch.batch);
        survey.healed |= std::exchange(optimizer.poisoned_after, std::nullopt).has_value();
      },
      [&](const FaultFired& fired) {
        survey.fired.insert(fired.kind);
        if (relaunches(fired.kind)) lower(survey.relaunched_at, batch.batch);
        if (strikes_metric(fired.kind)) survey.metrics_struck = std::max(survey.metrics_struck, ++metrics_struck);
        if (disturbs(fired.kind)) note_trouble(fired.batch, /*is_fault=*/true);
        if (fired.index < std::ssize(faults) && fired.kind != FaultKind::memory_limit)
          survey.endless_fault |= faults[fired.index].batch.endless();
      },
      [&](const OutOfMemory& /*failure*/) { note_trouble(batch.batch, /*is_fault=*/true); },
      [&](const NonFinite& first) { note_trouble(first.batch, /*is_fault=*/false); },
      [&](const Collective& /*collective*/) {
        if (++collectives <= end.matched_collectives) rank.batch_at_last_collective = batch.batch;
      },
      [&](const End& last) { rank.end = last; },
      [](const auto& /*other*/) {},
  };
  for (auto event = stream.next(); event && collectives <= end.matched_collectives; event = stream.next()) {
    std::visit(visitor, *event);
    if (std::holds_alternative<End>(*event)) break;
  }
  for (const auto& [number, optimizer] : optimizers) lower(survey.poisoned_after, optimizer.poisoned_after);
  return optimizers;
}

}  // namespace

Reading Survey::reading(std::int64_t optimizer) const {
  const auto size = usual_size.find(optimizer);
  return {.optimizer = optimizer, .usual_size = size != usual_size.end() ? size->second : 1, .left_loop = left_loop};
}

Survey survey_run(const history::History& history, const RunEnd& end, const std::vector<Fault>& faults,
                  const Survey* clean) {
  Survey survey;
  const std::map<std::int64_t, Surveyed> optimizers = survey_rank(history.stream(0), end, faults, survey);
  for (int rank = 1; rank < history.ranks(); ++rank) survey_rank(history.stream(rank), end, faults, survey);
  lower(survey.harmed_after, survey.poisoned_after);

  for (const auto& [number, optimizer] : optimizers) {
    survey.stepped = survey.stepped || optimizer.spacing.any();
    if (clean != nullptr && clean->usual_size.contains(number)) {
      survey.usual_size[number] = clean->usual_size.at(number);
    } else if (optimizer.spacing.any()) {
      survey.usual_size[number] = optimizer.spacing.usual();
    }
  }
  if (survey.usual_size.empty()) survey.usual_size[optimizers.empty() ? 0 : optimizers.begin()->first] = 1;
  survey.left_loop =
      end.outcome == Outcome::completed && !end.cut && clean != nullptr &&
      ((survey.batches() < clean->batches() && survey.ended_in_trouble(survey.batches())) || survey.was_preempted());
  return survey;
}

}  // namespace misstep::checker

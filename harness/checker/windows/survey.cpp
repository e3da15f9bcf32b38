#include "harness/checker/windows/survey.h"

#include <algorithm>
#include <iterator>
#include <utility>

#include "harness/support/overloaded.h"

namespace misstep::checker {
namespace {

/// An injected spike has a norm near 2^40 times the gradient's, and a healthy gradient's is far below this.
constexpr double kSpikeNorm = 1e4;
/// A `loss_spike` is far smaller. It has got through if the update is so many times the largest before it.
constexpr double kSpikeOverLargest = 4;
/// Real data has duplicates, but not in so many whole batches.
constexpr std::int64_t kBatchesToTellData = 2;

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
  std::vector<std::int64_t> applied;  ///< In a sharded run, the batches after which this rank updated its shard.
};

using Optimizers = std::map<std::int64_t, Surveyed>;

void lower(std::optional<std::int64_t>& bound, std::optional<std::int64_t> batch) {
  if (batch) bound = std::min(bound.value_or(*batch), *batch);
}

Optimizers survey_rank(history::Stream stream, const RunEnd& end, const std::vector<Fault>& faults, Survey& survey) {
  using namespace history;
  std::optional<std::int64_t> first_spike;
  for (const Fault& fault : faults) {
    if (makes_spike(fault.kind)) lower(first_spike, fault.batch.lowest());
  }
  const std::int64_t passed = end.passed.at(survey.ranks.size());
  Survey::Rank& rank = survey.ranks.emplace_back();
  Optimizers optimizers;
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
        survey.sharded |= start.sharded.value_or(false);
        if (start.shares_data) rank.shares_data = *start.shares_data;
      },
      [&](const Batch& begun) {
        if (begun.epoch != batch.epoch) first_of_epoch = begun.batch;
        batch = begun;
        if (++rank.batches <= kBatchesToTellData) rank.first_data += begun.data;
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
        if (survey.sharded && moved && window.changed.value_or(true)) optimizer.applied.push_back(batch.batch);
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
      [&](const Collective& collective) {
        if (++collectives <= passed && collective.is_of_all()) rank.batch_at_last_collective = batch.batch;
      },
      [&](const End& last) { rank.end = last; },
      [](const auto& /*other*/) {},
  };
  for (auto event = stream.next(); event && collectives <= passed; event = stream.next()) {
    std::visit(visitor, *event);
    if (std::holds_alternative<End>(*event)) break;
  }
  for (const auto& [number, optimizer] : optimizers) lower(survey.poisoned_after, optimizer.poisoned_after);
  return optimizers;
}

/// A rank that has not gone on may have been about to step, or to say that it had.
void note_parting(const std::vector<Optimizers>& ranks, Survey& survey) {
  const auto has_left = [&](std::size_t rank, std::int64_t batch) {
    return survey.ranks[rank].batches > batch + 1 || survey.ranks[rank].end.ending == history::Ending::completed;
  };
  for (std::size_t rank = 1; rank < ranks.size(); ++rank) {
    for (const auto& [number, own] : ranks[rank]) {
      if (!ranks[0].contains(number)) continue;
      std::vector<std::int64_t> apart;
      std::ranges::set_symmetric_difference(own.applied, ranks[0].at(number).applied, std::back_inserter(apart));
      const bool is_echo = !apart.empty() && survey.harmed_after && *survey.harmed_after < apart[0];
      if (!apart.empty() && !is_echo && has_left(0, apart[0]) && has_left(rank, apart[0]))
        lower(survey.parted_after, apart[0]);
    }
  }
  lower(survey.harmed_after, survey.parted_after);
}

}  // namespace

bool Survey::may_share_data(int rank, int other) const {
  return rank < std::ssize(ranks) && std::ranges::count(ranks[rank].shares_data, other) > 0;
}

bool Survey::repeats_data(int rank) const {
  for (int lower = 0; lower < rank; ++lower) {
    if (may_share_data(rank, lower) && ranks[lower].first_data == ranks[rank].first_data) return true;
  }
  return false;
}

int Survey::replicas() const {
  int count = 0;
  for (int rank = 0; rank < std::ssize(ranks); ++rank) count += repeats_data(rank) ? 0 : 1;
  return count;
}

Reading Survey::reading(std::int64_t optimizer) const {
  const auto size = usual_size.find(optimizer);
  return {.optimizer = optimizer, .usual_size = size != usual_size.end() ? size->second : 1, .left_loop = left_loop};
}

Survey survey_run(const history::History& history, const RunEnd& end, const std::vector<Fault>& faults,
                  const Survey* clean) {
  Survey survey;
  std::vector<Optimizers> ranks{survey_rank(history.stream(0), end, faults, survey)};
  for (int rank = 1; rank < history.ranks(); ++rank)
    ranks.push_back(survey_rank(history.stream(rank), end, faults, survey));
  lower(survey.harmed_after, survey.poisoned_after);
  note_parting(ranks, survey);

  const Optimizers& optimizers = ranks[0];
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

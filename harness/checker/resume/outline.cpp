#include "harness/checker/resume/outline.h"

#include <algorithm>
#include <ranges>

#include "harness/checker/resume/resumption.h"
#include "harness/checker/windows/window_reader.h"

namespace misstep::checker {
namespace {

constexpr std::int64_t kMostBatchesOutlined = 8192;

Outline::State outline_state(const history::State& state) {
  return {.weights = state.weights,
          .optimizer = state.optimizer.digest + (state.first_moment ? state.first_moment->digest : ""),
          .buffers = state.buffers.digest,
          .ema = state.ema ? state.ema->digest : ""};
}

void outline_batches(const Window& window, Outline& outline) {
  for (const RankWindow& rank : window.ranks) {
    std::ranges::copy_if(rank.saves, std::back_inserter(outline.saves),
                         [](const Save& save) { return save.checkpoint.saved; });
    outline.has_faults = outline.has_faults || !rank.faults.empty();
    if (rank.repeats_batch) continue;
    for (const BatchRecord& record : rank.batches) {
      const history::Batch& batch = record.batch;
      outline.batches[rank.rank].push_back(
          {batch.data, batch.random, batch.position, batch.scale, record.last_of_epoch});
    }
  }
}

}  // namespace

const Outline::State* Outline::state_after(std::int64_t optimizer, std::int64_t batch) const {
  const auto found = states.find(optimizer);
  if (found == states.end()) return nullptr;
  return &*std::prev(std::ranges::upper_bound(found->second, batch, {}, &State::batch));
}

Outline outline_of(const history::History& run, const CleanRun& clean) {
  Outline outline{.end = find_run_end(run, std::max(run.ranks(), 1))};
  outline.batches.resize(run.ranks());
  outline.whole = !outline.end.cut;
  for (const auto& [optimizer, profile] : clean.optimizers) {
    WindowReader reader(run, outline.end, clean.survey.reading(optimizer));
    std::vector<Outline::State> states(1);
    while (const std::optional<Window> window = reader.next()) {
      const RankWindow& rank = window->ranks[0];
      if (window->at(rank).batch > kMostBatchesOutlined) {
        outline.whole = false;
        break;
      }
      if (&profile == &clean.main()) outline_batches(*window, outline);
      if (!rank.end) continue;
      Outline::State& state = states.emplace_back(outline_state(rank.after()));
      state.batch = rank.batches.back().number();
      state.window = window->index;
      state.applied = rank.applied;
      state.lr = rank.end->lr;
    }
    if (!reader.first_rank().start()) continue;
    states[0] = outline_state(reader.first_rank().start()->state);
    outline.states[optimizer] = std::move(states);
  }
  return outline;
}

std::optional<std::int64_t> find_resume_point(const Outline& killed, const Outline& resumed) {
  if (resumed.states.empty()) return std::nullopt;
  const auto has_those_weights = [&](std::int64_t batch) {
    return std::ranges::any_of(resumed.states, [&](const auto& entry) {
      const Outline::State* state = killed.state_after(entry.first, batch);
      return state != nullptr && state->weights.digest == entry.second[0].weights.digest &&
             (state->batch >= 0 || entry.first == resumed.states.begin()->first);
    });
  };
  for (const Save& save : killed.saves | std::views::reverse) {
    if (has_those_weights(save.batch)) return save.batch;
  }
  // It may have saved just before a batch's step, or with something other than torch.save.
  for (std::int64_t batch = -1; batch < std::ssize(killed.batches[0]); ++batch) {
    if (has_those_weights(batch)) return batch;
  }
  return std::nullopt;
}

std::optional<std::int64_t> last_batch_kept(const history::History& killed, const history::History& resumed,
                                            const CleanRun& clean) {
  return find_resume_point(outline_of(killed, clean), outline_of(resumed, clean));
}

}  // namespace misstep::checker

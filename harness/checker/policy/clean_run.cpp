#include "harness/checker/policy/clean_run.h"

#include <algorithm>
#include <cmath>
#include <iterator>

#include "harness/checker/windows/window_reader.h"

namespace misstep::checker {
namespace {

// Enough to infer from, and they bound the memory.
constexpr std::size_t kUpdatesSampled = 32;
constexpr std::size_t kWindowsWeighed = 256;
constexpr std::size_t kSavesRemembered = 4096;

void sample_update(const Window& window, std::vector<UpdateSample>& samples) {
  const RankWindow& rank = window.ranks[0];
  if (!rank.applied || samples.size() == kUpdatesSampled) return;
  const Composition& composition = rank.weights.composition;
  samples.push_back({window.at(rank), rank.size(), rank.scale, rank.weights.of_batch, rank.weights.total(),
                     (composition.clip ? composition.since_clip : 1) * rank.end->multiplier, rank.clip_limit(),
                     composition.clip ? std::optional(*composition.clip) : std::nullopt, rank.weights.one_term,
                     rank.step_source(), rank.batches.back().loss_source()});
}

void note_batches(const RankWindow& rank, CleanRun& clean) {
  if (rank.poisoned_after && !rank.poisoned_before && clean.survey.poisoned_after)
    clean.sound_until = rank.batches[0].number();
  for (const Save& save : rank.saves) {
    if (save.checkpoint.saved && clean.saves.size() < kSavesRemembered) clean.saves.push_back(save.batch);
  }
  if (rank.repeats_batch) return;
  for (const BatchRecord& batch : rank.batches) {
    if (batch.number() == 0) clean.first_scale = batch.batch.scale;
    if (batch.first_of_epoch && !clean.epoch) clean.epoch = batch.number();
    if (batch.has_loss() && clean.precision == Precision::fp32) clean.precision = batch.loss()->precision;
    if (clean.loss_source.empty()) clean.loss_source = batch.loss_source();
    clean.schedule_source = batch.batch.scheduled_at.value_or(clean.schedule_source);
    clean.has_scaler = clean.has_scaler || batch.batch.scale != 1;
    clean.bad_losses += batch.bad_loss() ? 1 : 0;
  }
}

/// A fault is placed in the second whole window that was applied, if another follows to show whether the loop recovers.
std::int64_t first_steady_batch(const CleanRun& clean) {
  const std::vector<UpdateSample>& samples = clean.main().samples;
  if (samples.empty()) return 0;
  const auto later = std::find_if(samples.begin() + 1, samples.end(), [&](const UpdateSample& update) {
    return update.size == clean.window && *update.where.batch + 1 < clean.batches;
  });
  const UpdateSample& chosen = later != samples.end() ? *later : samples.front();
  return *chosen.where.batch - chosen.size + 1;
}

OptimizerProfile study_optimizer(const history::History& history, std::int64_t optimizer, CleanRun& clean,
                                 const std::set<std::string>& others_sites = {}) {
  const Reading reading = clean.survey.reading(optimizer);
  OptimizerProfile profile{.usual_size = *reading.usual_size};
  TailFinder tails(clean.survey, profile.usual_size, clean.end.cut, others_sites);
  std::vector<WindowWeights> weighed;
  WindowReader reader(history, clean.end, reading);
  while (const std::optional<Window> window = reader.next()) {
    const RankWindow& rank = window->ranks[0];
    if (rank.batches.empty()) continue;
    if (clean.optimizers.empty()) note_batches(rank, clean);
    for (const Share& share : rank.weights.composition.shares()) {
      if (share.of->rank == 0 && !share.of->empty) profile.followed_sites.insert(share.of->site);
    }
    const auto weights =
        window->quiet ? weights_of(*window, weight_tolerance(reader.first_rank().start())) : std::nullopt;
    if (weights && rank.size() == profile.usual_size && weighed.size() < kWindowsWeighed) weighed.push_back(*weights);
    if (const auto tail = tails.find(*window, rank); tail && !profile.tail) {
      profile.tail = tail;
      if (weights) profile.tail_total = weights->total;
    }
    profile.linear = profile.linear && rank.weights.linear;
    profile.rates.add(*window);
    profile.calls += rank.end ? 1 : 0;
    profile.updates += rank.applied ? 1 : 0;
    profile.skipped += !rank.applied && rank.closed && window->troubled() ? 1 : 0;
    profile.weights_moved |= rank.after().weights.digest != rank.before.weights.digest;
    profile.buffered |= rank.gradient && rank.gradient->buffered.value_or(false);
    profile.has_ema |= rank.after().ema.has_value();
    if (rank.applied) profile.last_applied = rank.batches.back().number();
    sample_update(*window, profile.samples);
  }
  profile.start = reader.first_rank().start();
  profile.weighting = infer_weighting(weighed, weight_tolerance(profile.start));
  return profile;
}

/// Whose a loss is shows only once every optimizer has been studied.
void tell_losses_apart(const history::History& history, CleanRun& clean) {
  for (auto& [optimizer, profile] : clean.optimizers) {
    for (const auto& [number, other] : clean.optimizers) {
      std::ranges::set_difference(other.followed_sites, profile.followed_sites,
                                  std::inserter(profile.others_sites, profile.others_sites.end()));
    }
    if (profile.others_sites.empty() || !profile.tail || profile.tail->kind != Tail::drop) continue;
    const OptimizerProfile again = study_optimizer(history, optimizer, clean, profile.others_sites);
    profile.tail = again.tail;
    profile.tail_total = again.tail_total;
  }
}

/// Nothing if it has other ranks, or the harness failed in it: a reference run that failed is no evidence.
std::optional<RunEnd> end_of_reference(const history::History* run, int ranks) {
  if (run == nullptr || run->ranks() != ranks) return std::nullopt;
  RunEnd end = find_run_end(*run, ranks);
  return end.outcome ? std::optional(std::move(end)) : std::nullopt;
}

std::optional<RankWindow> next_update(WindowReader& reader) {
  while (std::optional<Window> window = reader.next()) {
    if (window->ranks[0].applied) return std::move(window->ranks[0]);
  }
  return std::nullopt;
}

}  // namespace

const OptimizerProfile& CleanRun::of(std::int64_t optimizer) const {
  static const OptimizerProfile kBlank;
  const auto found = optimizers.find(optimizer);
  return found != optimizers.end() ? found->second : kBlank;
}

double relative_distance(const history::Summary& a, const history::Summary& b) {
  double squares = 0;
  for (std::size_t i = 0; i < a.sketch.size(); ++i) squares += std::pow(a.sketch[i] - b.sketch[i], 2);
  return a.digest == b.digest ? 0 : std::sqrt(squares) / a.norm;
}

std::optional<Repeatability> compare_repeat(const history::History& first, const Survey& survey,
                                            const history::History& second) {
  const auto first_end = end_of_reference(&first, first.ranks());
  const auto second_end = end_of_reference(&second, first.ranks());
  if (!first_end || !second_end) return std::nullopt;
  Repeatability found;
  for (const auto& [optimizer, size] : survey.usual_size) {
    WindowReader ours(first, *first_end, survey.reading(optimizer));
    WindowReader theirs(second, *second_end, survey.reading(optimizer));
    for (std::int64_t updates = 1;; ++updates) {
      const auto b = next_update(theirs);
      const auto a = b ? next_update(ours) : std::nullopt;
      if (!a) break;
      found.updates = std::max(found.updates, updates);
      if (a->after().weights.digest == b->after().weights.digest) continue;
      const bool start_apart = updates == 1 && a->before.weights.digest != b->before.weights.digest;
      if (!found.differs_after) found.differs_after = start_apart ? -1 : a->batches.back().number();
      found.noise = std::max(found.noise, relative_distance(a->after().weights, b->after().weights));
    }
  }
  return found;
}

CleanRun study_clean_run(const history::History& history) {
  using history::Role;
  const history::History& run = history.run(Role::clean) != nullptr ? *history.run(Role::clean) : history;
  CleanRun clean{.end = find_run_end(run, std::max(run.ranks(), 1)), .ranks = run.ranks()};
  clean.survey = survey_run(run, clean.end, {}, nullptr);
  clean.batches = clean.survey.batches();
  clean.window = clean.survey.main_size();
  const auto rescaled_end = end_of_reference(history.run(Role::quarter_scale), clean.ranks);
  for (const auto& [optimizer, size] : clean.survey.usual_size) {
    OptimizerProfile profile = study_optimizer(run, optimizer, clean);
    if (rescaled_end) {
      WindowReader reader(*history.run(Role::quarter_scale), *rescaled_end, clean.survey.reading(optimizer));
      while (const std::optional<Window> window = reader.next())
        sample_update(*window, profile.samples_at_quarter_scale);
    }
    clean.optimizers.emplace(optimizer, std::move(profile));
  }
  tell_losses_apart(run, clean);
  clean.evaluations = evaluations_of(run);
  clean.steady = first_steady_batch(clean);
  clean.on_gpu = clean.main().start && clean.main().start->device != "cpu";
  clean.redirected =
      std::ranges::any_of(clean.survey.ranks, [](const auto& rank) { return rank.end.redirected.value_or(false); });
  if (const history::History* rerun = history.run(Role::rerun)) clean.rerun = compare_repeat(run, clean.survey, *rerun);
  return clean;
}

}  // namespace misstep::checker

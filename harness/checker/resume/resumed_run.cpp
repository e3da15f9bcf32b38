// Names what a program's resume lost. Its first state is compared with the killed run's own, which noise cannot blur,
// and what follows with the unbroken run.

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <functional>
#include <set>
#include <span>
#include <sstream>

#include "harness/checker/resume/outline.h"
#include "harness/checker/resume/resumption.h"
#include "harness/support/text.h"

namespace misstep::checker {
namespace {

using history::Role;

constexpr Cause kCannotResume{"cannot-resume", "save under a temporary name, and rename the file once it is whole"};
constexpr Cause kCannotReshard{
    .name = "cannot-reshard",
    .fix = "save with `torch.distributed.checkpoint`, whose files load on any number of ranks",
    .since = 3};
constexpr Cause kResumeDiffers{
    "differs",
    "also save and restore the optimizer, the scheduler, the scaler, the random state and the place in the data"};
constexpr Cause kRandomStateLost{.name = "randomness",
                                 .fix =
                                     "to repeat a run bit for bit, also save and restore the state of every generator, "
                                     "such as `torch.get_rng_state()`",
                                 .gravity = Gravity::choice_unless_expected,
                                 .since = 2};

constexpr std::string_view kKeepThePosition = "save the epoch and the batch within it, and go on from the next one";
constexpr std::string_view kKeepTheEma = "save and load the EMA, with its count of updates";
constexpr std::string_view kKeepTheScaler = "save and load the scaler's whole `state_dict()`";

/// One rerun is one sample of the noise, so a resume may be so many times further off.
constexpr double kNoiseMargin = 10;
/// Two runs that differ at all may differ by a few units in the last place of each weight.
constexpr double kLeastNoise = 1e-6;

/// One thing that the checkpoint lacks, and how to mend that.
struct Lost {
  std::string what;
  std::string_view fix;
};

/// How the program's runs differ by themselves.
struct Noise {
  double weights = 0;    ///< How far apart they are: 0 if they repeat bit for bit.
  bool in_data = false;  ///< As from augmentation on a GPU. A batch's digest then does not tell which batch it is.
};

std::vector<std::string> generator_states(const Outline::Batch& batch) {
  std::vector<std::string> states;
  std::istringstream digests(batch.random.value_or(""));
  for (std::string digest; std::getline(digests, digest, '.');) states.push_back(digest);
  return states;
}

/// Those that the loop draws from. Any other may differ after a resume, and explains nothing.
std::set<std::size_t> generators_in_use(std::span<const Outline::Batch> batches) {
  std::set<std::size_t> used;
  if (batches.empty()) return used;
  const std::vector<std::string> first = generator_states(batches.front());
  for (const Outline::Batch& batch : batches) {
    const std::vector<std::string> states = generator_states(batch);
    for (std::size_t i = 0; i < std::min(states.size(), first.size()); ++i) {
      if (states[i] != first[i]) used.insert(i);
    }
  }
  return used;
}

class Comparison {
 public:
  Comparison(const Outline& killed, const Outline& resumed, const Outline& unbroken, std::int64_t kept,
             const CleanRun& clean)
      : killed_(killed), resumed_(resumed), unbroken_(unbroken), kept_(kept), clean_(clean) {}

  void compare(const Noise& noise) {
    for (const auto& [optimizer, states] : resumed_.states) compare_start(optimizer, states[0]);
    compare_first_scale();
    // Other ranks have other batches, so nothing that follows can be held against them.
    if (resumed_.batches.size() != killed_.batches.size()) {
      updates_ = 1;
      return;
    }
    compare_stops();
    for (std::size_t rank = 0; rank < std::min(resumed_.batches.size(), unbroken_.batches.size()); ++rank)
      compare_batches(rank, noise.in_data);
    for (const auto& [optimizer, states] : resumed_.states) compare_updates(optimizer, states, noise.weights);
    if (!weights_part_at_ || !lost.empty()) return;
    if (other_scale_at_ && other_scale_at_ <= weights_part_at_ && !other_data_) {
      lose(fmt::format("the scaler's count of clean steps: the loss scale differs from batch {} on", *other_scale_at_),
           kKeepTheScaler);
    } else if (other_random_ || other_data_) {
      random_state_alone = true;
    } else {
      lose(fmt::format("something that the loop carries, such as a gradient accumulated at the save or a counter: the "
                       "weights differ from batch {} on, with the same data, state and learning rate",
                       *weights_part_at_),
           "save only between windows, and with all that the loop carries from one to the next");
    }
  }

  /// The updates that were compared, and the window in which the runs stopped, if they did.
  [[nodiscard]] std::int64_t windows() const { return updates_ + (either_stopped() ? 1 : 0); }

  std::vector<Lost> lost;
  bool random_state_alone = false;

 private:
  [[nodiscard]] bool either_stopped() const {
    return resumed_.end.outcome != Outcome::completed || unbroken_.end.outcome != Outcome::completed;
  }

  /// Under faults that go on, a loop's count of them shows in when it gives up.
  void compare_stops() {
    const std::int64_t ours = kept_ + std::ssize(resumed_.batches[0]);
    const std::int64_t theirs = std::ssize(unbroken_.batches[0]) - 1;
    if (!either_stopped() || (ours == theirs && resumed_.end.outcome == unbroken_.end.outcome)) return;
    // The two budgets count from different batches, so a run that was cut sooner shows nothing.
    if ((resumed_.end.cut && ours < theirs) || (unbroken_.end.cut && theirs < ours)) return;
    const auto ending = [](const Outline& run, std::int64_t batch) {
      return fmt::format("{} batch {}", run.end.outcome == Outcome::completed ? "gets past" : "ends at", batch);
    };
    lose(fmt::format("its count of bad batches, the patience: it {}, and the unbroken run {}", ending(resumed_, ours),
                     ending(unbroken_, theirs)),
         "save and load the count that decides when to stop");
  }

  void lose(std::string what, std::string_view fix) {
    if (std::ranges::count(lost, fix, &Lost::fix) == 0) lost.push_back({std::move(what), fix});
  }

  void compare_start(std::int64_t optimizer, const Outline::State& start) {
    const Outline::State* saved = killed_.state_after(optimizer, kept_);
    if (saved == nullptr || saved->batch < 0) return;
    const std::string name = clean_.of(optimizer).start ? clean_.of(optimizer).start->optimizer.value_or("") : "";
    const std::string whose = name.empty() ? "" : fmt::format(" ({})", name);
    if (start.weights.digest != saved->weights.digest)
      lose("the weights of one optimizer" + whose, "save and load every model");
    if (start.optimizer != saved->optimizer)
      lose("the optimizer's state" + whose, "save and load each optimizer's `state_dict()`");
    // A batch after the last update has moved the buffers since they were read.
    if (start.buffers != saved->buffers && saved->batch == kept_ && optimizer == resumed_.states.begin()->first)
      lose("the buffers, such as BatchNorm's running statistics",
           "save the model's `state_dict()`, and not only its parameters");
    if (!start.ema.empty() && !saved->ema.empty() && start.ema != saved->ema) lose("the EMA", kKeepTheEma);
  }

  void compare_first_scale() {
    const auto& expected = std::ssize(killed_.batches[0]) > kept_ + 1 ? killed_.batches[0] : unbroken_.batches[0];
    if (std::ssize(expected) <= kept_ + 1 || resumed_.batches[0][0].scale == expected[kept_ + 1].scale) return;
    lose(fmt::format("the scaler's state: the loss scale is {:g} and not {:g}", resumed_.batches[0][0].scale,
                     expected[kept_ + 1].scale),
         kKeepTheScaler);
  }

  /// Other data may come of other random numbers. It comes of a lost position if the epoch then ends elsewhere.
  void compare_batches(std::size_t rank, bool data_is_noisy) {
    using Batch = Outline::Batch;
    const std::span<const Batch> ours = resumed_.batches[rank];
    const std::span<const Batch> all = unbroken_.batches[rank];
    const std::span<const Batch> theirs = all.subspan(std::min<std::size_t>(kept_ + 1, all.size()));
    const auto first_difference = [&](const auto& member) -> std::optional<std::int64_t> {
      const auto [a, b] = std::ranges::mismatch(ours, theirs, {}, member, member);
      return a != ours.end() && b != theirs.end() ? std::optional(kept_ + 1 + (a - ours.begin())) : std::nullopt;
    };
    if (rank == 0) other_scale_at_ = first_difference(&Batch::scale);
    const auto other_data = first_difference(&Batch::data);
    const auto other_random = first_difference([used = generators_in_use(all)](const Batch& batch) {
      std::vector<std::string> states = generator_states(batch);
      for (std::size_t i = 0; i < states.size(); ++i) {
        if (!used.contains(i)) states[i].clear();
      }
      return states;
    });
    other_random_ |= other_random.has_value();
    other_data_ |= other_data && !data_is_noisy;

    const bool runs_on = unbroken_.whole && ours.size() > theirs.size();
    if (!either_stopped() && (runs_on || (resumed_.whole && ours.size() < theirs.size()))) {
      return lose(
          fmt::format("the sampler's position: it made {} updates than the unbroken run", runs_on ? "more" : "fewer"),
          kKeepThePosition);
    }
    if (!other_data) return;
    const bool sees_epoch_end =
        std::ranges::any_of(ours, &Batch::last_of_epoch) || std::ranges::any_of(theirs, &Batch::last_of_epoch);
    // The last batch of a run that was cut does not show whether its epoch went on.
    const auto ends_elsewhere = first_difference(&Batch::last_of_epoch);
    const bool moved = sees_epoch_end
                           ? ends_elsewhere && *ends_elsewhere < kept_ + std::min(std::ssize(ours), std::ssize(theirs))
                           : first_difference(&Batch::position).has_value();
    // A loader may have a generator of its own, which is not seen.
    const bool may_be_random = (other_random && other_random <= other_data) || ours[0].position || !ours[0].random;
    if (moved || !(may_be_random || data_is_noisy))
      lose(fmt::format("the sampler's position: batch {} is not the one that came next", *other_data),
           kKeepThePosition);
  }

  void compare_updates(std::int64_t optimizer, const std::vector<Outline::State>& states, double noise) {
    const auto found = unbroken_.states.find(optimizer);
    if (found == unbroken_.states.end()) return;
    const auto next_applied = [](auto from, const auto& all) {
      return std::find_if(from, all.end(), [](const auto& state) { return state.applied; });
    };
    auto theirs =
        next_applied(std::ranges::upper_bound(found->second, kept_, {}, &Outline::State::batch), found->second);
    std::int64_t compared = 0;
    for (auto ours = next_applied(states.begin(), states); ours != states.end() && theirs != found->second.end();
         ours = next_applied(ours + 1, states), theirs = next_applied(theirs + 1, found->second)) {
      // A rate may follow the loss, and a skip the data. After other weights only a scheduler that counts is held to
      // it.
      const bool is_comparable =
          !weights_part_at_ || weights_part_at_ >= theirs->batch ||
          (ours->batch + kept_ + 1 == theirs->batch &&
           (!clean_.schedule_source.empty() || clean_.of(optimizer).rates.pace() != Pace::slower));
      if (ours->lr != theirs->lr && is_comparable && std::ranges::count(lost, kKeepThePosition, &Lost::fix) == 0) {
        lose(fmt::format("the schedule: the update at batch {} has a learning rate of {:.4g} and not {:.4g}",
                         theirs->batch, ours->lr, theirs->lr),
             "save and load the scheduler's `state_dict()`");
      }
      const bool parts = ours->weights.digest != theirs->weights.digest &&
                         (noise == 0 || !(relative_distance(theirs->weights, ours->weights) <= noise));
      if (parts) weights_part_at_ = std::min(weights_part_at_.value_or(theirs->batch), theirs->batch);
      if (!weights_part_at_ && noise == 0 && !ours->ema.empty() && !theirs->ema.empty() && ours->ema != theirs->ema)
        lose(fmt::format("the EMA, or the count that its decay follows: it differs from batch {} on", theirs->batch),
             kKeepTheEma);
      updates_ = std::max(updates_, ++compared);
    }
  }

  const Outline& killed_;
  const Outline& resumed_;
  const Outline& unbroken_;
  std::int64_t kept_;
  const CleanRun& clean_;
  std::int64_t updates_ = 0;
  bool other_random_ = false;
  bool other_data_ = false;
  std::optional<std::int64_t> other_scale_at_;
  std::optional<std::int64_t> weights_part_at_;
};

bool draws_other_data(const Outline& one, const Outline& other) {
  const auto differ = [](const auto& ours, const auto& theirs) {
    const auto [a, b] = std::ranges::mismatch(ours, theirs, {}, &Outline::Batch::data, &Outline::Batch::data);
    return a != ours.end() && b != theirs.end();
  };
  return !std::ranges::equal(one.batches, other.batches, std::not_fn(differ));
}

Noise noise_of(const history::History& history, const history::History& clean_run, const CleanRun& clean) {
  const history::History* repeat = history.run(Role::repeat);
  if (repeat == nullptr) return {};
  const auto found = compare_repeat(clean_run, clean.survey, *repeat);
  return {found && found->differs_after ? kNoiseMargin * std::max(found->noise, kLeastNoise) : 0,
          draws_other_data(outline_of(clean_run, clean), outline_of(*repeat, clean))};
}

}  // namespace

Resumption compare_resumed_run(const Scenario& scenario, const history::History& history, const Survey& survey,
                               const CleanRun& clean, Result& result) {
  Resumption resumption;
  const auto doubt = [&](std::string why) {
    resumption.doubt = std::move(why);
    return resumption;
  };
  const auto restart = std::ranges::find_if(
      scenario.faults, [&](const Fault& fault) { return relaunches(fault.kind) && survey.fired.contains(fault.kind); });
  if (restart == scenario.faults.end()) return resumption;
  const history::History* second = history.run(Role::resumed);
  const history::History* clean_run = history.run(Role::clean);
  if (second == nullptr || clean_run == nullptr) return doubt("the history does not hold the resumed run");

  const Outline killed = outline_of(history, clean);
  const Outline resumed = outline_of(*second, clean);
  const std::int64_t last = survey.batches() - 1;
  const Location where{0, std::nullopt, last};
  Restart& row = result.restarts.emplace_back(
      Restart{.batch = survey.relaunched_at.value_or(last), .during = restart->during, .kind = restart->kind});
  const bool on_other_ranks = second->ranks() != history.ranks();
  const std::string ended =
      fmt::format("{} at batch {}{}", restart->kind == FaultKind::preempt ? "preempted" : "killed", row.batch,
                  on_other_ranks ? " and started again on " + counted(second->ranks(), "rank") : "");
  result.outcome = resumed.end.outcome.value_or(Outcome::crashed);
  result.reason = resumed.end.reason;
  if (resumed.end.outcome == Outcome::timeout) return doubt("the resumed run timed out");
  if (resumed.end.outcome != Outcome::completed && !resumed.has_faults) {
    if (killed.saves.empty())
      return doubt("the script could not resume, and had not called torch.save before it was killed: " +
                   resumed.end.reason);
    const auto* end = std::get_if<history::End>(&resumed.end.stances[resumed.end.rank]);
    resumption.flaws.push_back(
        {on_other_ranks ? kCannotReshard : kCannotResume, where,
         fmt::format("the script had saved a checkpoint, and could not resume{}: {}",
                     on_other_ranks ? " on " + counted(second->ranks(), "rank") : "", resumed.end.reason),
         end != nullptr ? end->source.value_or("") : ""});
    return resumption;
  }
  if (resumed.states.empty() || resumed.batches[0].empty()) return doubt("the resumed script ran no batch");
  result.fingerprint = resumed.states.begin()->second.back().weights.digest;

  const std::optional<std::int64_t> kept = find_resume_point(killed, resumed);
  const std::string source =
      killed.saves.empty() ? clean.loss_source : killed.saves.back().checkpoint.source.value_or("");
  const auto differs = [&](const std::string& how, std::string_view fix) {
    Cause cause = kResumeDiffers;
    cause.fix = fix;
    resumption.flaws.push_back(
        {cause, where, fmt::format("{}, the run does not go on as an unbroken one: {}", ended, how), source});
    return resumption;
  };
  const auto state_after = [&](std::int64_t batch) { return killed.state_after(resumed.states.begin()->first, batch); };
  const Outline::State* last_saved = killed.saves.empty() ? nullptr : state_after(killed.saves.back().batch);
  if (kept.value_or(-1) < 0 && last_saved != nullptr && last_saved->batch >= 0) {
    return differs(
        kept ? "it had saved a checkpoint, and started from the beginning"
             : "it resumed with weights that the killed run never had",
        "load the model's `state_dict()` from the last checkpoint, in full precision, before the first batch");
  }
  if (!kept || (*kept < 0 && clean.saves.empty())) {
    return doubt(fmt::format(
        "no checkpoint was in reach: the script saved none {}, so there was nothing to resume from",
        clean.saves.empty() ? "in its first " + counted(clean.batches, "batch", "batches") : "before it was killed"));
  }
  row.resumed_at = state_after(*kept) != nullptr ? state_after(*kept)->window + 1 : 0;
  row.batches_lost = std::max<std::int64_t>(last - 1 - *kept, 0);

  const history::History& unbroken_run =
      history.run(Role::unbroken) != nullptr ? *history.run(Role::unbroken) : *clean_run;
  const Outline unbroken = outline_of(unbroken_run, clean);
  const bool stops_for_faults = resumed.has_faults && unbroken.end.outcome == Outcome::stopped;
  if (unbroken.end.outcome != Outcome::completed && !stops_for_faults) return doubt("the unbroken run did not finish");
  const Noise noise = noise_of(history, *clean_run, clean);
  Comparison comparison(killed, resumed, unbroken, *kept, clean);
  comparison.compare(noise);
  resumption.windows_compared = comparison.windows();
  if (on_other_ranks) resumption.not_tested = "the batches after a resume on other ranks: only its state was compared";
  if (noise.weights > 0)
    resumption.not_tested =
        "a resume, bit for bit: the script differs from its own rerun, so it was compared within that noise";
  if (!comparison.lost.empty()) {
    std::vector<std::string> parts;
    parts.reserve(comparison.lost.size());
    for (const Lost& lost : comparison.lost) parts.push_back(lost.what);
    return differs(fmt::format("it resumed after batch {}, and lost {}", *kept, fmt::join(parts, "; and ")),
                   comparison.lost.size() == 1 ? comparison.lost[0].fix : kResumeDiffers.fix);
  }
  if (comparison.random_state_alone) {
    resumption.flaws.push_back({kRandomStateLost, where,
                                fmt::format("{}, the run resumed after batch {} and lost only its "
                                            "random state: it draws other numbers than an unbroken one",
                                            ended, *kept),
                                source});
  }
  return comparison.windows() > 0 ? resumption
                                  : doubt("the resumed script made no update that the unbroken run has too");
}

}  // namespace misstep::checker

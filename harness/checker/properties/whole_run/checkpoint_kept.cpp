#include <fmt/format.h>

#include <algorithm>
#include <cmath>

#include "harness/checker/property.h"

namespace misstep::checker {
namespace {

using history::Checkpoint;
using history::WeightsSaved;

constexpr std::string_view kWriteThenRename = "save under a temporary name, and `os.replace` the file once it is whole";
constexpr std::string_view kTestBeforeSaving =
    "test the weights before each save, and keep the good file if they are not finite";
constexpr Cause kSavedInPlace{.name = "in-place", .fix = kWriteThenRename, .gravity = Gravity::choice, .since = 3};
constexpr Cause kRemovedFirst{.name = "removed-first",
                              .fix = "remove the old checkpoint only once the new one is whole",
                              .gravity = Gravity::choice,
                              .since = 3};
constexpr Cause kEvictsLastGood{.name = "non-finite", .fix = kTestBeforeSaving, .since = 3};
constexpr Cause kEvictsGood{.name = "non-finite", .fix = kTestBeforeSaving, .gravity = Gravity::choice, .since = 3};
constexpr std::string_view kAskIfBetter =
    "ask whether the metric is better, as in `if loss < best`, which a NaN never is";
constexpr Cause kNanReplacesBest{.name = "nan-as-best", .fix = kAskIfBetter, .since = 3};
constexpr Cause kNanSavedAsBest{.name = "nan-as-best", .fix = kAskIfBetter, .gravity = Gravity::choice, .since = 3};
constexpr Cause kWorseAsBest{
    .name = "worse-as-best", .fix = "compare the metric the other way round", .gravity = Gravity::choice, .since = 3};
constexpr Cause kNotCopied{
    .name = "not-copied", .fix = "keep `copy.deepcopy(model.state_dict())`", .gravity = Gravity::choice, .since = 3};

/// A metric that the probe does not see may improve a few times in a row by itself.
constexpr std::int64_t kSavesThatFollowMetric = 4;

class CheckpointKept : public Check {
 public:
  using Check::Check;

 private:
  /// The built-in trainer declares what its best is.
  void on_window(const Evidence& evidence) override {
    if (!run_.known.exhaustive) return;
    for (const Save& save : evidence.window.ranks[0].saves) {
      if (!save.checkpoint.weights) continue;
      if (save.checkpoint.weights->earlier > 0) exercised();
      check_save(save.checkpoint, /*is_poisoned=*/save.checkpoint.nonfinite > 0);
      const std::optional<float>& loss = evidence.rulings.validation_loss;
      if (!save.is_of_best() || !loss || evidence.rulings.is_best) continue;
      tell(std::isnan(*loss) ? kNanReplacesBest : kWorseAsBest, save.checkpoint,
           fmt::format(
               "window {}'s weights were saved as the best, with a validation loss of {:.6g}, which is no better",
               evidence.window.index, *loss));
    }
  }

  void on_end() override {
    if (run_.known.exhaustive) return;
    own_ = evaluations_of(run_.history);
    const auto& poisoned_after = run_.survey.poisoned_after;
    for (const Checkpoint& save : own_.saves)
      check_save(save, poisoned_after && save.weights->batch >= *poisoned_after);
    set_evidence(std::ranges::count_if(own_.saves, [](const Checkpoint& save) { return save.weights->earlier > 0; }));
    check_kept_in_memory();
    const history::History* worsened = run_.history.run(history::Role::worsened);
    if (worsened == nullptr || !own_.first_struck) return;
    const Evaluations worse = evaluations_of(*worsened);
    if (worse.first_struck != own_.first_struck) return;
    if (run_.survey.fired.contains(FaultKind::nan_metric)) check_nan(worse);
    check_direction(worse);
  }

  void tell(const Cause& cause, const Checkpoint& save, std::string message) {
    found(cause, {.rank = own_.saving_rank, .batch = save.weights->batch}, save.source.value_or(""),
          std::move(message));
  }

  void check_save(const Checkpoint& save, bool is_poisoned) {
    const WeightsSaved& weights = *save.weights;
    if (is_poisoned) {
      if (save.nonfinite == 0 || !weights.displaces) return;
      return tell(weights.left == 0 ? kEvictsLastGood : kEvictsGood, save,
                  fmt::format("the save after batch {} held non-finite weights, and took the place of {}",
                              weights.batch, weights.left == 0 ? "the last good checkpoint" : "a good checkpoint"));
    }
    // What is saved after a fault may be a file for debugging.
    if (!run_.survey.before_faults(weights.batch) && !run_.survey.was_preempted()) return;
    if (weights.in_place) {
      tell(kSavedInPlace, save,
           fmt::format("the save after batch {} was written into a good checkpoint, which a kill would leave torn",
                       weights.batch));
    } else if (weights.earlier > 0 && weights.intact == 0 && own_.saving_ranks <= 1) {
      tell(kRemovedFirst, save,
           fmt::format("the last good checkpoint was removed before the save after batch {} was whole", weights.batch));
    }
  }

  void check_kept_in_memory() {
    for (const Survey::Rank& rank : run_.survey.ranks) {
      if (const std::optional<history::StaleState>& state = rank.end.stale_state) {
        return found(kNotCopied, {.batch = state->taken_after}, state->source.value_or(""),
                     fmt::format("the `state_dict()` from after batch {} shares the model's memory, so it held later "
                                 "weights when it was used after batch {}",
                                 state->taken_after, state->used_after));
      }
    }
  }

  /// The first evaluation is the best so far, so a place that saves the best has saved before.
  [[nodiscard]] bool has_saved_before(const std::string& site) const {
    return std::ranges::any_of(own_.saves, [&](const Checkpoint& save) {
      return save.weights->site == site && save.weights->evaluations < own_.first_struck;
    });
  }

  /// Up to the first evaluation that is struck the runs are the same, so only the metric can make them differ there.
  void check_nan(const Evaluations& worse) {
    const std::int64_t first = *own_.first_struck;
    for (const Checkpoint& save : own_.saves) {
      const std::string& site = save.weights->site;
      // Or the first best is saved by a line of its own. A file for debugging takes no good one's place.
      const bool saves_best = has_saved_before(site) || save.weights->displaces;
      if (save.weights->evaluations != first || !saves_best) continue;
      // A loop may save its last state as it stops for the NaN.
      if (own_.saves_after(first, site) <= worse.saves_after(first, site) || std::ssize(own_.metrics) == first)
        continue;
      tell(save.weights->displaces ? kNanReplacesBest : kNanSavedAsBest, save,
           fmt::format("a NaN metric counts as the best so far: after batch {} it led to a save{}, and a worse metric "
                       "leads to none",
                       save.weights->batch, save.weights->displaces ? " in the place of a good checkpoint" : ""));
    }
  }

  void check_direction(const Evaluations& worse) {
    const Evaluations& clean = run_.clean.evaluations;
    const std::int64_t first = *own_.first_struck;
    // A run's last evaluation may be followed by a save because it is the last.
    const std::int64_t end = std::min(std::ssize(worse.metrics), std::ssize(clean.metrics));
    for (const Checkpoint& save : worse.saves) {
      const std::string& site = save.weights->site;
      if (save.weights->evaluations != first || first >= end) continue;
      std::int64_t next = first;
      bool differs = false;
      for (; next < end && worse.saves_after(next, site) > 0; ++next)
        differs = differs || worse.saves_after(next, site) > clean.saves_after(next, site);
      const bool differs_at_once = worse.saves_after(first, site) > clean.saves_after(first, site);
      const bool always_saves = next == end && next - first >= kSavesThatFollowMetric;
      const bool follows_metric = always_saves && differs;
      if (!(has_saved_before(site) ? differs_at_once || follows_metric : save.weights->displaces && follows_metric))
        continue;
      tell(kWorseAsBest, save,
           "a worse metric counts as the best so far: it leads to a save, where a better one leads to none");
    }
  }

  Evaluations own_;
};

}  // namespace

Property checkpoint_kept() {
  return {"checkpoint-kept",
          "safety",
          "A good checkpoint is never replaced or evicted by a non-finite, worse-as-best or half-written one.",
          "The saved files that hold the weights are followed through renames and removals. A save depends "
          "on the metric if it is missing from a run in which only the metric differs. Exercised by a second save.",
          "test the weights, save under a temporary name, rename, and only then remove older files",
          {make_check<CheckpointKept>},
          "two saves of the weights",
          "save",
          /*of_whole_run=*/true};
}

}  // namespace misstep::checker

#include <fmt/format.h>

#include <algorithm>
#include <map>

#include "harness/checker/property.h"

namespace misstep::checker {
namespace {

using history::Layers;
using history::Mode;

constexpr Cause kLeftInEval{.name = "left-in-eval",
                            .fix = "call `model.train()` after each evaluation",
                            .gravity = Gravity::choice,
                            .since = 3};
constexpr Cause kTurnedOn{.name = "turned-on",
                          .fix =
                              "call `model.train()` before the first batch too or, for layers that are to stay frozen, "
                              "put them back in eval mode after each `train()`",
                          .gravity = Gravity::choice,
                          .since = 3};
constexpr Cause kEvaluatesWithDropout{
    .name = "evaluates-with-dropout",
    .fix = "call `model.eval()` before the evaluation, and give `F.dropout` the argument `training=self.training`",
    .gravity = Gravity::choice,
    .since = 3};
constexpr Cause kEvaluationMovesState{
    .name = "evaluation-moves-state", .fix = "call `model.eval()` before the evaluation", .since = 3};

constexpr std::size_t kMostModes = 4096;

bool is_any_on(Layers layers) { return layers == Layers::on || layers == Layers::mixed; }

/// Above zero if more of them are on than were. Attention with its dropout off shows none at all.
int change_in(Layers before, Layers after) {
  const auto level = [](Layers layers) { return layers == Layers::on ? 2 : layers == Layers::mixed ? 1 : 0; };
  return level(after) - level(before);
}

class ModesConsistent : public Check {
 public:
  using Check::Check;

 private:
  void on_window(const Evidence& evidence) override { windows_ += evidence.window.ranks[0].applied ? 1 : 0; }

  void on_end() override {
    const history::History unbroken = run_.unbroken();
    std::vector<Mode> of_first_rank;
    for (int rank = 0; rank < unbroken.ranks(); ++rank) {
      const std::vector<Mode> modes = history::first_of<Mode>(unbroken.stream(rank), kMostModes);
      if (!modes.empty()) set_evidence(windows_);
      if (rank == 0) of_first_rank = modes;
      // A pipeline's later stages have other layers.
      const bool is_replica = rank > 0 && run_.scenario.program && !run_.survey.repeats_data(rank);
      std::map<std::string, const Mode*> last;
      for (const Mode& mode : modes) {
        const Mode* before = std::exchange(last[mode.site], &mode);
        if (before == nullptr && is_replica) check_start(rank, mode, of_first_rank);
        // The way back, at the next epoch's start, is no second mistake.
        if (before != nullptr && check_training(rank, *before, mode)) break;
      }
    }
    if (!run_.known.exhaustive && !run_.scenario.faults.empty()) return;
    for (const history::Metric& metric : evaluations_of(unbroken).metrics) check_evaluation(metric);
  }

  /// A rank that evaluates before its first batch has no earlier mode of its own to be held to.
  void check_start(int rank, const Mode& own, const std::vector<Mode>& of_first_rank) {
    const auto first = std::ranges::find(of_first_rank, own.site, &Mode::site);
    if (first == of_first_rank.end() || first->batch != own.batch || first->trainable != own.trainable) return;
    const auto change = [&](Layers a, Layers b) {
      return first->training != own.training || (a != Layers::absent && b != Layers::absent) ? change_in(a, b) : 0;
    };
    const int dropout = change(first->dropout, own.dropout);
    const int more_on = dropout != 0 ? dropout : change(first->batch_norm, own.batch_norm);
    if (more_on == 0) return;
    const int in_eval = more_on < 0 ? rank : 0;
    found(kLeftInEval, {.rank = in_eval, .batch = own.batch}, own.source.value_or(""),
          fmt::format("rank {} trained batch {} with {} in eval mode, where rank {} had it in training mode", in_eval,
                      own.batch, dropout != 0 ? "dropout" : "BatchNorm", rank - in_eval));
  }

  /// Says whether it has found something.
  bool check_training(int rank, const Mode& before, const Mode& now) {
    // A new stage freezes or unfreezes parameters too.
    if (!now.after_evaluation || now.trainable != before.trainable) return false;
    const bool flag_moved = now.training != before.training;
    // While the model's own flag stays, BatchNorm may be frozen and a dropout rate set to zero on purpose.
    const bool has_rate = now.dropout != Layers::absent && before.dropout != Layers::absent;
    const int dropout = flag_moved || has_rate ? change_in(before.dropout, now.dropout) : 0;
    const int any_norm = change_in(before.batch_norm, now.batch_norm);
    const int norm = flag_moved || (any_norm > 0 && before.batch_norm != Layers::absent) ? any_norm : 0;
    if (dropout == 0 && norm == 0) return false;
    const bool is_off = dropout + norm < 0;
    found(
        is_off ? kLeftInEval : kTurnedOn, {.rank = rank, .batch = now.batch}, now.source.value_or(""),
        fmt::format("after an evaluation, batch {} trained with {} in {} mode, where earlier batches had it in {} mode",
                    now.batch, dropout != 0 ? "dropout" : "BatchNorm", is_off ? "eval" : "training",
                    is_off ? "training" : "eval"));
    return true;
  }

  void check_evaluation(const history::Metric& metric) {
    const Location where{.batch = metric.batch};
    if (is_any_on(metric.batch_norm)) {
      found(kEvaluationMovesState, where, metric.source.value_or(""),
            fmt::format("the evaluation after batch {} ran BatchNorm in training mode, so its data entered the running "
                        "statistics",
                        metric.batch));
    } else if (is_any_on(metric.dropout)) {
      found(kEvaluatesWithDropout, where, metric.source.value_or(""),
            fmt::format("the evaluation after batch {} ran with dropout on", metric.batch));
    }
  }

  std::int64_t windows_ = 0;
};

}  // namespace

Property modes_consistent() {
  return {
      "modes-consistent",
      "safety",
      "Training keeps its mode across an evaluation. Evaluation runs in eval mode, and changes no state.",
      "Each dropout and BatchNorm operation shows its mode as it runs. An evaluation is a call of the model with no "
      "backward pass, whose output is compared with targets. Exercised by a run that has such layers.",
      "call `model.eval()` before each evaluation, and `model.train()` after it",
      {make_check<ModesConsistent>},
      "dropout or BatchNorm",
      "window",
      /*of_whole_run=*/true};
}

}  // namespace misstep::checker

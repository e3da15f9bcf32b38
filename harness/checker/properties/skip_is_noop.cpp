#include <fmt/format.h>

#include <algorithm>

#include "harness/checker/property.h"

namespace misstep::checker {
namespace {

constexpr Cause kSkipMoves{
    "state", "do not call the optimizer: with a zero gradient, momentum and weight decay still move the weights"};
constexpr Cause kBadGradsNotAsDeclared{"not-as-declared", "change the loop, or `bad_grads`"};
constexpr Cause kBuffersNotAsDeclared{
    .name = "buffers-not-as-declared", .fix = "change the loop, or `on_skip.buffers`", .since = 2};
constexpr Cause kSpikeApplied{.name = "spike-applied", .fix = "change the loop, or `spike`", .since = 3};
constexpr Cause kStepBeforeTraining{.name = "step-before-training",
                                    .fix =
                                        "where there is no checkpoint to load, leave the new optimizer alone: "
                                        "`get_state_dict` steps it to make its state",
                                    .gravity = Gravity::choice,
                                    .since = 3};

class SkipIsNoop : public Check {
 public:
  using Check::Check;

 private:
  void on_window(const Evidence& evidence) override {
    const Window& window = evidence.window;
    if (window.index == 0 && evidence.start && evidence.start->stepped_at) {
      found(kStepBeforeTraining, {.rank = 0}, *evidence.start->stepped_at,
            "the optimizer took a step with no gradient before the first batch, and has counted it: each update is "
            "corrected as if it came one later");
    }
    const bool spikes = std::ranges::any_of(evidence.rulings.ranks, &Ruling::spike);
    if (evidence.harmed_before || (evidence.harmed_after && !run_.known.exhaustive && !spikes)) return;
    for (const RankWindow& rank : window.ranks) {
      const Ruling& ruling = evidence.ruling(rank);
      if (ruling.action == Action::skip) exercised();
      if (ruling.spike || (!rank.applied && has_spike(rank))) checks("spike");
      if (ruling.spike && rank.applied) {
        found(kSpikeApplied, window.first_trouble().value_or(window.at(rank)), rank.step_source(),
              fmt::format(
                  "window {} was applied, and its gradient's norm of {:.4g} is above the {:.4g} that `spike` allows",
                  window.index, rank.unclipped_norm(), *ruling.spike_norm));
      } else if (ruling.action == Action::skip && rank.applied) {
        report_change(window, rank);
      } else {
        check_answers(window, rank, ruling.answers);
      }
    }
  }

  static bool has_spike(const RankWindow& rank) {
    return std::ranges::any_of(rank.faults, makes_spike, &history::FaultFired::kind);
  }

  void report_change(const Window& window, const RankWindow& rank) {
    const bool weights = rank.after().weights.digest != rank.before.weights.digest;
    found(kSkipMoves, window.at_culprit(rank), rank.step_source(),
          run_.known.exhaustive
              ? fmt::format("window {} had to be skipped, and it changed the {}", window.index,
                            weights ? "weights" : "optimizer's state")
              : fmt::format(
                    "window {} had to be skipped, and the optimizer was called with {} gradient, which changed {}",
                    window.index, rank.gradient->held.finite() ? "a zero" : "its non-finite",
                    weights ? "the weights" : "its state"));
  }

  /// Whether it stops in time is for patience-exact, and a GradScaler skips whatever the loop would do without one.
  void check_answers(const Window& window, const RankWindow& rank, const Answers& answers) {
    const BadGrads declared = run_.policy.bad_grads;
    const bool differs =
        !answers.bad_grads.empty() && checks("bad_grads") && std::ranges::count(answers.bad_grads, declared) == 0;
    if (differs && declared != BadGrads::stop && (rank.applied || (rank.scale == 1 && !rank.stopped()))) {
      found(kBadGradsNotAsDeclared, window.at_culprit(rank),
            rank.gradient ? rank.step_source() : rank.batches.back().loss_source(),
            fmt::format("window {} was {}, and `bad_grads: {}` is declared", window.index,
                        rank.applied ? "applied with its bad values cleared" : "skipped", name_of(declared)));
    }
    if (run_.is_main && answers.buffers && checks("on_skip.buffers") &&
        answers.buffers != run_.policy.on_skip.buffers) {
      found(kBuffersNotAsDeclared, window.at_culprit(rank), rank.batches.front().forward_source(),
            fmt::format("the skipped window {} {} the buffers, and `on_skip.buffers: {}` is declared", window.index,
                        answers.buffers == OnSkipPolicy::Buffers::keep ? "changed" : "did not change",
                        name_of(run_.policy.on_skip.buffers)));
    }
  }
};

}  // namespace

Property skip_is_noop() {
  return {"skip-is-noop",
          "safety",
          "A window that had to be skipped changes no weight and no optimizer state.",
          "The digests before and after the window must be equal. `bad_grads: apply` and `zero` declare an update, and "
          "are exempt. Exercised by a skipped window.",
          "do not call the optimizer: with a zero gradient, momentum and weight decay still move the weights",
          {make_check<SkipIsNoop>},
          "a window that the loop skips"};
}

}  // namespace misstep::checker

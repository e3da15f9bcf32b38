#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <map>

#include "harness/checker/property.h"
#include "harness/support/text.h"

namespace misstep::checker {
namespace {

constexpr std::string_view kTestTheGradient =
    "test the gradient before every step, in every precision, and if it is not finite clear it and do not step";
constexpr std::string_view kKeepFp32 =
    "keep the weights and the optimizer's state in fp32; an epsilon of 1e-8 is zero in fp16";
constexpr Cause kPoisonedWeights{"weights", kTestTheGradient};
constexpr Cause kPoisonedOptimizer{.name = "weights", .fix = kTestTheGradient, .name_in_trainer = "optimizer's state"};
constexpr Cause kBadUpdateOfWeights{.name = "update", .fix = kKeepFp32, .name_in_trainer = "weights"};
constexpr Cause kBadUpdateOfOptimizer{.name = "update", .fix = kKeepFp32, .name_in_trainer = "optimizer's state"};
constexpr Cause kPoisonedBuffers{
    "buffers",
    "copy the buffers before the forward pass, and put them back when its loss or its gradient is not finite"};
constexpr Cause kInfiniteScale{"scale", "bound the scale's growth"};
constexpr Cause kPoisonedEma{.name = "EMA", .fix = "update the EMA only after a step that was applied", .since = 2};
constexpr Cause kBadCheckpoint{.name = "checkpoint",
                               .fix = "test what is about to be saved, and keep the good file if it is not finite",
                               .since = 2};
constexpr Cause kRolledBack{.name = "rolled-back", .fix = kTestTheGradient, .gravity = Gravity::choice, .since = 2};

class StateFinite : public Check {
 public:
  using Check::Check;

 private:
  /// A part of the state that has turned non-finite. A program may still put a good one back.
  struct Harm {
    const Cause* cause;
    Location where;
    std::string source;
    std::string message;
    std::int64_t window;
  };
  enum class Part { weights, scale, ema, buffers };

  void on_window(const Evidence& evidence) override {
    const Window& window = evidence.window;
    if (!trouble_ && !evidence.before_faults) trouble_ = std::pair(window.first_trouble(), forward_source(window));
    for (const RankWindow& rank : window.ranks) {
      if (rank.end) exercised();
      if (rank.end && !(run_.known.exhaustive && poisoned_)) check_state(evidence, rank);
      for (const Save& save : rank.saves) check_save(evidence, rank, save.checkpoint);
    }
    poisoned_ = poisoned_ || window.poisoned_after();
    last_window_ = window.index;
  }

  void on_end() override {
    for (const auto& [place, harm] : harms_) {
      // A loop that stops there does nothing with its buffers, and poisoned weights spoil them anyway.
      const bool is_moot =
          place.second == Part::buffers && (run_.is_echo(*harm.where.batch + run_.profile.usual_size) ||
                                            (run_.end.outcome != Outcome::completed && harm.window == last_window_));
      if (!is_moot) found(*harm.cause, harm.where, harm.source, harm.message);
    }
  }

  static std::string forward_source(const Window& window) {
    const auto where = window.first_trouble();
    return where ? window.ranks[*where->rank].find(*where->batch)->forward_source() : "";
  }

  void note(const RankWindow& rank, Part part, Harm harm) {
    if (run_.known.exhaustive) return found(*harm.cause, harm.where, "", std::move(harm.message));
    harms_.try_emplace({rank.rank, part}, std::move(harm));
  }

  void check_state(const Evidence& evidence, const RankWindow& rank) {
    const Window& window = evidence.window;
    const history::State& state = rank.after();
    const history::State& first = evidence.start ? evidence.start->state : state;
    const auto left = [&](std::int64_t count, std::string_view part) {
      return fmt::format("window {} left {} in the {}", window.index, counted(count, "non-finite value"), part);
    };
    const bool poisoned = poison_in(state) > poison_in(first);
    if (!poisoned) note_healed(window, rank);
    if (state.buffers.nonfinite <= first.buffers.nonfinite) harms_.erase({rank.rank, Part::buffers});
    if (state.ema && state.ema->finite()) harms_.erase({rank.rank, Part::ema});
    if (std::isfinite(state.scale)) harms_.erase({rank.rank, Part::scale});

    if (poisoned) {
      if (!evidence.harmed_before) note_poison(window, rank, first);
    } else if (!std::isfinite(state.scale)) {
      note(rank, Part::scale,
           {&kInfiniteScale, window.at(rank), rank.step_source(),
            fmt::format("the loss scale became {} after window {}", state.scale, window.index)});
    } else if (state.ema && !state.ema->finite()) {
      note(rank, Part::ema, {&kPoisonedEma, window.at(rank), rank.step_source(), left(state.ema->nonfinite, "EMA")});
    } else if (run_.known.exhaustive && !state.buffers.finite() &&
               (rank.before.buffers.finite() || window.index == 0)) {
      // Buffers move in the forward pass, also of a batch that is then dropped.
      const auto culprit = std::ranges::find_if(rank.batches, [](const BatchRecord& batch) {
        return batch.first_nonfinite && batch.first_nonfinite->phase == Phase::forward &&
               batch.first_nonfinite->module != "loss";
      });
      note(rank, Part::buffers,
           {&kPoisonedBuffers, culprit != rank.batches.end() ? window.at(rank, *culprit) : window.at(rank), "",
            left(state.buffers.nonfinite, "buffers")});
    } else if (!run_.known.exhaustive && state.buffers.nonfinite > first.buffers.nonfinite) {
      // A program's state is read only after an update, which may come windows later.
      const bool by_fault = trouble_ && trouble_->first;
      const Location where = by_fault ? *trouble_->first : window.first_trouble().value_or(window.at(rank));
      note(rank, Part::buffers,
           {&kPoisonedBuffers, where, by_fault ? trouble_->second : rank.batches.back().forward_source(),
            fmt::format("batch {}'s forward pass left {} in the buffers, such as BatchNorm's running statistics, and "
                        "they stay there",
                        *where.batch, counted(state.buffers.nonfinite, "non-finite value")),
            window.index});
    }
  }

  void note_poison(const Window& window, const RankWindow& rank, const history::State& first) {
    const history::State& state = rank.after();
    const bool in_weights = state.weights.nonfinite > first.weights.nonfinite;
    const std::string harm = fmt::format(
        "{} in the {}",
        counted(in_weights ? state.weights.nonfinite : poison_in(state) - state.weights.nonfinite, "non-finite value"),
        in_weights ? "weights" : "optimizer's state");
    const bool by_gradient = summed_bad_gradient(rank);
    // A finite spike that overflows the optimizer's state is the fault's own doing.
    if (!run_.known.exhaustive && !by_gradient && std::ranges::any_of(run_.survey.fired, makes_spike)) return;
    const Cause& cause = by_gradient ? (in_weights ? kPoisonedWeights : kPoisonedOptimizer)
                                     : (in_weights ? kBadUpdateOfWeights : kBadUpdateOfOptimizer);
    note(rank, Part::weights,
         {&cause, window.at_culprit(rank), rank.step_source(),
          run_.known.exhaustive ? fmt::format("window {} left {}", window.index, harm)
          : by_gradient
              ? fmt::format("the weights are poisoned: window {}'s gradient was not finite, and its step left {}",
                            window.index, harm)
              : fmt::format("window {}'s gradient was finite, and its step left {}", window.index, harm),
          window.index});
  }

  void note_healed(const Window& window, const RankWindow& rank) {
    const auto healed = harms_.extract({rank.rank, Part::weights});
    if (healed.empty()) return;
    const Harm& harm = healed.mapped();
    found(kRolledBack, harm.where, harm.source,
          fmt::format("window {} poisoned the state, and the loop went back to a good one by window {}: the work "
                      "between was lost",
                      harm.window, window.index));
  }

  /// A program may keep a bad batch beside its checkpoints, for debugging, and saves poisoned weights as an echo.
  void check_save(const Evidence& evidence, const RankWindow& rank, const history::Checkpoint& checkpoint) {
    // The metric may be saved beside the weights.
    if (!checkpoint.saved || checkpoint.nonfinite == 0 || !run_.is_main || run_.survey.metrics_struck > 0) return;
    if (!run_.known.exhaustive && (evidence.harmed_after || !checkpoint.replaces.value_or(false) || !harms_.empty()))
      return;
    found(kBadCheckpoint, evidence.window.at(rank), checkpoint.source.value_or(""),
          fmt::format("the checkpoint after window {} was saved with {}{}", evidence.window.index,
                      counted(checkpoint.nonfinite, "non-finite value"),
                      checkpoint.replaces.value_or(false) ? ", over a good one" : ""));
  }

  bool poisoned_ = false;
  std::int64_t last_window_ = 0;
  std::map<std::pair<int, Part>, Harm> harms_;  ///< By rank.
  std::optional<std::pair<std::optional<Location>, std::string>>
      trouble_;  ///< The first fault, and its forward pass's source.
};

}  // namespace

Property state_finite() {
  return {"state-finite",
          "safety",
          "Weights, buffers, optimizer state, loss scale and saved checkpoints stay finite.",
          "Every element is tested after every window, and each checkpoint is read back. Exercised by any window.",
          "test the gradient before every step, in every precision, and restore the buffers of what is skipped",
          {make_check<StateFinite>},
          "a call of the optimizer"};
}

}  // namespace misstep::checker

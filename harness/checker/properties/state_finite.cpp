#include <fmt/format.h>

#include <algorithm>
#include <cmath>

#include "harness/checker/property.h"
#include "harness/support/text.h"

namespace misstep::checker {
namespace {

class StateFinite : public Check {
 public:
  using Check::Check;

  void on_window(const Evidence& evidence) override {
    const Window& window = evidence.window;
    for (const RankWindow& rank : window.ranks) {
      if (!rank.end) continue;
      exercised();
      if (!poisoned_) check_state(window, rank);
      for (const history::Checkpoint& checkpoint : rank.checkpoints) {
        if (!checkpoint.saved || checkpoint.nonfinite == 0) continue;
        violated("checkpoint", window.at(rank),
                 fmt::format("the checkpoint after window {} was saved with {}", window.index,
                             counted(checkpoint.nonfinite, "non-finite value")));
      }
    }
    poisoned_ = poisoned_ || window.poisoned_after();
  }

 private:
  void check_state(const Window& window, const RankWindow& rank) {
    const history::State& state = rank.after();
    const auto report = [&](std::string_view part, std::int64_t count, const Location& where) {
      violated(part, where,
               fmt::format("window {} left {} in the {}", window.index, counted(count, "non-finite value"), part));
    };
    const std::int64_t in_optimizer =
        state.optimizer.nonfinite + (state.first_moment ? state.first_moment->nonfinite : 0);
    if (!state.weights.finite()) {
      report("weights", state.weights.nonfinite, window.at_culprit(rank));
    } else if (in_optimizer > 0) {
      report("optimizer's state", in_optimizer, window.at_culprit(rank));
    } else if (!std::isfinite(state.scale)) {
      violated("scale", window.at(rank),
               fmt::format("the loss scale became {} after window {}", state.scale, window.index));
    } else if (state.ema && !state.ema->finite()) {
      report("EMA", state.ema->nonfinite, window.at(rank));
    } else if (!state.buffers.finite() && (rank.before.buffers.finite() || window.index == 0)) {
      // Buffers move in the forward pass, also of a batch that is then dropped.
      const auto culprit = std::ranges::find_if(rank.batches, [](const BatchRecord& batch) {
        return batch.first_nonfinite && batch.first_nonfinite->phase == Phase::forward &&
               batch.first_nonfinite->module != "loss";
      });
      report("buffers", state.buffers.nonfinite,
             culprit != rank.batches.end() ? window.at(rank, *culprit) : window.at(rank));
    }
  }

  bool poisoned_ = false;
};

}  // namespace

Property state_finite() {
  return {"state-finite",
          "safety",
          "Weights, buffers, optimizer state, loss scale and saved checkpoints stay finite.",
          "Every element is tested after every window, and each checkpoint is read back. Exercised by any window.",
          "test the gradient before every step, in every precision, and restore the buffers of what is skipped",
          make_check<StateFinite>};
}

}  // namespace misstep::checker

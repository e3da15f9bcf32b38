#include <fmt/format.h>

#include "harness/checker/property.h"

namespace misstep::checker {
namespace {

class SkipIsNoop : public Check {
 public:
  using Check::Check;

  void on_window(const Evidence& evidence) override {
    const Window& window = evidence.window;
    for (const RankWindow& rank : window.ranks) {
      if (evidence.ruling(rank).action != Action::skip || window.poisoned_before()) continue;
      exercised();
      if (rank.applied()) {
        const bool weights = rank.after().weights.digest != rank.before.weights.digest;
        violated("state", window.at_culprit(rank),
                 fmt::format("window {} had to be skipped, and it changed the {}", window.index,
                             weights ? "weights" : "optimizer's state"));
      }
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
          make_check<SkipIsNoop>};
}

}  // namespace misstep::checker

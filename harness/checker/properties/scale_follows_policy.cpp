#include <fmt/format.h>

#include "harness/checker/property.h"
#include "harness/checker/sketch.h"

namespace misstep::checker {
namespace {

constexpr double kTolerance = 1e-6;

class ScaleFollowsPolicy : public Check {
 public:
  using Check::Check;

  void on_window(const Evidence& evidence) override {
    const Window& window = evidence.window;
    for (const RankWindow& rank : window.ranks) {
      if (rank.batches.empty() && !rank.end) continue;
      const double initial = has_scaler(run_.policy) ? run_.policy.scaler->initial : 1;
      if (window.index == 0 && !nearly_equal(rank.scale_at_start, initial, kTolerance)) {
        violated("initial", {rank.rank, 0, 0},
                 fmt::format("the scale starts at {:g}, and the policy says {:g}", rank.scale_at_start, initial));
      }
      check_constant(window, rank);

      const Ruling& ruling = evidence.ruling(rank);
      if (ruling.action == Action::nothing || ruling.action == Action::stop) continue;
      if (has_scaler(run_.policy)) exercised();
      if (nearly_equal(rank.after().scale, ruling.next_scale, kTolerance)) continue;
      violated("step", ruling.overflow ? window.at_culprit(rank) : window.at(rank),
               fmt::format("after {} window {} the scale went from {:g} to {:g}, and the policy gives {:g}",
                           ruling.overflow ? "the overflow in"
                           : ruling.judged ? "the clean"
                                           : "the dropped",
                           window.index, rank.scale(), rank.after().scale, ruling.next_scale));
    }
  }

 private:
  void check_constant(const Window& window, const RankWindow& rank) {
    double scale = rank.scale_at_start;
    for (const BatchRecord& batch : rank.batches) {
      if (batch.batch.scale != scale && !batch.has_fault({FaultKind::rank_drift})) {
        violated(
            "within", window.at(rank, batch),
            fmt::format("the scale went from {:g} to {:g} inside window {}", scale, batch.batch.scale, window.index));
      }
      scale = batch.batch.scale;
    }
  }
};

}  // namespace

Property scale_follows_policy() {
  return {"scale-follows-policy",
          "policy",
          "The loss scale is constant within a window and follows the declared scaler.",
          "The scale is read at every batch and after every window, and compared with a model of the scaler that is "
          "fed the measured overflows. Exercised in fp16 with a scaler.",
          "update the scale once per window, from that window's overflow",
          make_check<ScaleFollowsPolicy>};
}

}  // namespace misstep::checker

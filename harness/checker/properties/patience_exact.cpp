#include <fmt/format.h>

#include "harness/checker/property.h"

namespace misstep::checker {
namespace {

using history::Ending;

class PatienceExact : public Check {
 public:
  using Check::Check;

  void on_window(const Evidence& evidence) override {
    for (const RankWindow& rank : evidence.window.ranks) {
      if (rank.out_of_memory()) check_memory(evidence.window, rank);
      const Ruling& ruling = evidence.ruling(rank);
      const bool found_drift = evidence.rulings.replica_check_due && evidence.rulings.replicas_differ;
      if (ruling.action == Action::nothing) continue;
      if (ruling.stop || (ruling.troubled && has_rule_for_stopping())) exercised();
      if (ruling.stop) {
        check_stopped(evidence.window, rank, *ruling.stop);
      } else if (rank.stopped() && !found_drift) {
        violated(
            "early", evidence.window.at(rank),
            fmt::format("the run stopped in window {}, before any rule of the policy said so", evidence.window.index));
      }
    }
  }

 private:
  [[nodiscard]] bool has_rule_for_stopping() const {
    const Policy& policy = run_.policy;
    return policy.patience ||
           (has_scaler(policy) && (policy.scale_watch || policy.scaler->at_min == ScalerPolicy::AtMin::stop));
  }

  void check_stopped(const Window& window, const RankWindow& rank, const Stop& stop) {
    const Location where = stop.at_batch ? Location{rank.rank, window.index, stop.at_batch} : window.at(rank);
    const bool ran_on = stop.at_batch && rank.batches.back().number() > stop.at_batch;
    const bool went_on = !rank.ending || rank.ending == Ending::completed || rank.ending == Ending::blocked;
    if (!ran_on && !went_on) return;
    violated("late", where,
             fmt::format("the run should have stopped at {} {}: {}", stop.at_batch ? "batch" : "window",
                         stop.at_batch.value_or(window.index), stop.cause));
  }

  void check_memory(const Window& window, const RankWindow& rank) {
    const bool must_end = run_.policy.oom == Oom::stop;
    if (must_end) exercised();
    if (must_end && rank.end) {
      violated("late", window.at(rank),
               fmt::format("memory ran out in window {}, and `oom: stop` ends the run", window.index));
    } else if (!must_end && rank.ending == Ending::out_of_memory) {
      violated("early", window.at(rank),
               fmt::format("the run ended for lack of memory, which `oom: {}` survives", name_of(run_.policy.oom)));
    }
  }
};

}  // namespace

Property patience_exact() {
  return {"patience-exact",
          "policy",
          "The run stops exactly when the policy says: no sooner and no later.",
          "A model of `patience`, `scale_watch`, `scaler.at_min`, `bad_grads: stop` and `oom` is fed the measured "
          "losses, gradients and refusals. Exercised when something happens that a declared rule might count.",
          "count first, then compare with >, and clear the count where the policy says",
          make_check<PatienceExact>};
}

}  // namespace misstep::checker

#include <fmt/format.h>

#include <algorithm>

#include "harness/checker/property.h"
#include "harness/support/text.h"

namespace misstep::checker {
namespace {

using history::Ending;

constexpr Cause kStopsLate{"late", "count first, then compare with >"};
constexpr Cause kStopsEarly{"early", "compare the count with >, and clear it where the policy says"};
constexpr Cause kOutlivesMemory{
    .name = "oom-not-as-declared", .fix = "change the loop, or `oom`", .name_in_trainer = "late", .since = 2};
constexpr Cause kDiesOfMemory{
    .name = "oom-not-as-declared", .fix = "change the loop, or `oom`", .name_in_trainer = "early", .since = 2};
constexpr Cause kNeverStops{"never-stops", "count the bad windows in a row, and raise when the count exceeds a limit",
                            Gravity::choice};
constexpr Cause kRetriesForEver{.name = "retries-for-ever",
                                .fix = "count the batches in a row that ran out of memory, and raise after a few",
                                .gravity = Gravity::choice,
                                .since = 3};
/// Fewer show nothing: any patience would outlast them.
constexpr std::int64_t kFewestBadBatches = 8;

class PatienceExact : public Check {
 public:
  using Check::Check;

 private:
  void on_window(const Evidence& evidence) override {
    const Window& window = evidence.window;
    if (!run_.is_main || (run_.survey.metrics_struck > 0 && evidence.before_faults)) return;
    if (!first_trouble_ && !evidence.before_faults) {
      first_trouble_ = window.first_trouble();
      if (first_trouble_) source_ = source_of(window, *first_trouble_);
    }
    steps_in_trouble_ += first_trouble_ && window.ranks[0].gradient ? 1 : 0;
    has_applied_ = has_applied_ || window.ranks[0].applied;
    trains_ =
        trains_ || (window.ranks[0].applied && !run_.survey.before_faults(window.ranks[0].batches.front().number()));
    for (const RankWindow& rank : window.ranks) {
      if (rank.out_of_memory() && checks("oom")) check_memory(window, rank);
      const Ruling& ruling = evidence.ruling(rank);
      const bool found_drift = evidence.rulings.replica_check_due && evidence.rulings.replicas_differ;
      if (ruling.action == Action::nothing && !ruling.stop) continue;
      if (ruling.stop || (ruling.troubled && has_rule_for_stopping())) exercised();
      if (ruling.stop) {
        check_stopped(window, rank, *ruling.stop);
      } else if (rank.stopped() && run_.survey.was_preempted()) {
        continue;
      } else if (rank.stopped() && !run_.known.declares("patience")) {
        // Without a declared patience any stop is sound.
        if (first_trouble_) exercised();
      } else if (rank.stopped() && !found_drift && !was_due_ && (run_.known.exhaustive || !rank.out_of_memory())) {
        found(kStopsEarly, window.at(rank), end_source(rank),
              fmt::format("the run stopped in window {}, before any rule of the policy said so", window.index));
      }
    }
  }

  /// A batch that ran out of memory made no loss.
  static std::string source_of(const Window& window, const Location& where) {
    const BatchRecord* batch = window.ranks[*where.rank].find(*where.batch);
    return batch->out_of_memory() && !batch->has_loss() ? batch->forward_source() : window.loss_source(where);
  }

  void on_end() override {
    if (!run_.is_main || !run_.survey.endless_fault || !first_trouble_ || run_.survey.harmed_after) return;
    const bool has_declared_stop = run_.known.declares("patience") || run_.policy.bad_grads == BadGrads::stop;
    const std::int64_t batches = run_.survey.batches() - *run_.survey.first_fault;
    // Where one rank's batches are dropped and the others' are applied, training goes on.
    if (has_declared_stop || run_.end.outcome != Outcome::completed || batches < kFewestBadBatches || trains_) return;
    if (is_within_patience_of_protect())
      return run_.findings.add_not_tested("the patience of `protect`: the run ends before that runs out");
    set_evidence(batches / run_.profile.usual_size);
    if (run_.survey.fired == std::set{FaultKind::alloc_failure}) {
      return found(
          kRetriesForEver, *first_trouble_, source_,
          fmt::format("no stop when nothing fits in memory: the run went through {} in a row, applied nothing, and {}",
                      counted(batches, "failed batch", "failed batches"),
                      run_.end.cut ? "was still going" : "ended as if all were well"));
    }
    found(kNeverStops, *first_trouble_, source_,
          fmt::format("no stop under endless {}: the run went through {} in a row, applied nothing, and {}",
                      run_.survey.fired == std::set{FaultKind::loss_spike} ? "spikes" : "NaNs",
                      counted(batches, "bad batch", "bad batches"),
                      run_.end.cut ? "was still going" : "ended as if all were well"));
  }

  /// It counts the calls of the optimizer or the scaler, so a loop that skips those is on its own.
  [[nodiscard]] bool is_within_patience_of_protect() const {
    const auto& patience = run_.scenario.trainer.patience;
    const std::int64_t backoffs = has_applied_ ? BackoffAllowance::kFromAGoodScale : BackoffAllowance::kFromTheStart;
    return run_.scenario.program.protect && patience && steps_in_trouble_ > 0 &&
           steps_in_trouble_ <= patience->limit + (run_.clean.has_scaler ? backoffs : 0);
  }

  bool has_rule_for_stopping() {
    const Policy& policy = run_.policy;
    const bool has_patience = checks("patience") && (policy.patience || !run_.known.exhaustive);
    const bool has_watch = run_.known.scaled && checks("scale_watch") && policy.scale_watch;
    return has_patience || has_watch ||
           (run_.known.models_scaler() && policy.scaler->at_min == ScalerPolicy::AtMin::stop);
  }

  [[nodiscard]] std::string end_source(const RankWindow& rank) const {
    return run_.known.exhaustive ? ""
                                 : run_.survey.ranks[rank.rank].end.source.value_or(rank.batches.back().loss_source());
  }

  void check_stopped(const Window& window, const RankWindow& rank, const Stop& stop) {
    has_rule_for_stopping();
    const Location where = stop.at_batch ? Location{rank.rank, window.index, stop.at_batch} : window.at(rank);
    const bool ran_on = stop.at_batch && rank.batches.back().number() > stop.at_batch;
    // A program's own end, and a wait for the rank that has stopped, are no going on.
    const bool outlived = run_.known.exhaustive ? rank.ending == Ending::completed || rank.ending == Ending::blocked
                                                : rank.ending == Ending::completed && run_.end.cut;
    was_due_ = !run_.known.exhaustive;
    if (!ran_on && rank.ending && !outlived) return;
    found(kStopsLate, where, window.loss_source(where),
          fmt::format("the run should have stopped at {} {}: {}", stop.at_batch ? "batch" : "window",
                      stop.at_batch.value_or(window.index), stop.cause));
  }

  void check_memory(const Window& window, const RankWindow& rank) {
    const Oom declared = run_.policy.oom;
    if (declared == Oom::stop || !run_.known.exhaustive) exercised();
    const bool died = rank.ending == Ending::out_of_memory ||
                      (!run_.known.exhaustive && rank.stopped() && rank.batches.back().out_of_memory());
    if (declared == Oom::stop && rank.closed) {
      found(kOutlivesMemory, window.at(rank), window.loss_source(window.at(rank)),
            fmt::format("memory ran out in window {}, and `oom: stop` ends the run", window.index));
    } else if (declared != Oom::stop && died) {
      found(kDiesOfMemory, window.at(rank), end_source(rank),
            fmt::format("the run ended for lack of memory, which `oom: {}` survives", name_of(declared)));
    } else if (declared == Oom::drop_window && rank.applied && !run_.known.exhaustive) {
      found(kOutlivesMemory, window.at(rank), rank.step_source(),
            fmt::format("memory ran out in window {}, which was applied, and `oom: drop_window` is declared",
                        window.index));
    }
  }

  std::optional<Location> first_trouble_;  ///< From a program's first fault on.
  std::string source_;
  std::int64_t steps_in_trouble_ = 0;
  bool has_applied_ = false;
  bool trains_ = false;
  bool was_due_ = false;  ///< A stop that comes after that is late, and not early.
};

}  // namespace

std::unique_ptr<Check> check_early_stopping(const Run& run, std::string_view property);

Property patience_exact() {
  return {"patience-exact",
          "policy",
          "The run stops exactly when the policy says: no sooner and no later.",
          "A model of `patience`, `scale_watch`, `scaler.at_min`, `bad_grads: stop`, `early_stop` and `oom` is fed the "
          "measured "
          "losses, gradients and refusals. Exercised when something happens that a declared rule might count, or a "
          "script stops after a fault. A script's early stopping is held to what it does when its metric gets worse.",
          "count first, then compare with >, and clear the count where the policy says",
          {make_check<PatienceExact>, check_early_stopping},
          "a fault that the loop stops for, or that lasts and does no harm"};
}

}  // namespace misstep::checker

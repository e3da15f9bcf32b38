#include <fmt/format.h>

#include <algorithm>

#include "harness/checker/property.h"

namespace misstep::checker {
namespace {

constexpr Cause kCrash{
    "crash", "make the path that skips leave the scaler, the optimizer and the model as the next batch expects them"};
constexpr Cause kStaleGradient{
    .name = "stale-gradient", .fix = "clear the gradient on the path that skips, too", .name_in_trainer = "skipped"};
constexpr Cause kNeverAgain{
    .name = "never-again",
    .fix = "reset whatever carries over from batch to batch, such as a hidden state, when a batch is bad",
    .name_in_trainer = "skipped"};
constexpr Cause kOverflowStops{.name = "overflow-stops",
                               .fix =
                                   "a GradScaler overflows by design as it grows: let `scaler.step()` skip the window, "
                                   "and stop only after many in a row",
                               .since = 2};
constexpr Cause kCrashOnSigterm{
    .name = "crash-on-sigterm", .fix = "let the handler only set a flag, and save when the window is over", .since = 3};
/// A program may rest for a window or two after a fault.
constexpr std::int64_t kWindowsToRecover = 3;

/// Extreme data is a fault too, where the policy says what must come of it.
bool is_disturbed(const RankWindow& rank) {
  return rank.out_of_memory() || std::ranges::any_of(rank.faults, [](const history::FaultFired& fault) {
           return disturbs(fault.kind) || fault.kind == FaultKind::degenerate_batch;
         });
}

bool is_clean(const RankWindow& rank) {
  const auto is_bad = [](const BatchRecord& batch) { return batch.bad_loss() || batch.bad_gradient; };
  return !is_disturbed(rank) && std::ranges::none_of(rank.batches, is_bad);
}

class Recovers : public Check {
 public:
  using Check::Check;

 private:
  void on_window(const Evidence& evidence) override {
    const Window& window = evidence.window;
    if (window.resumed) last_fault_ = window.index;
    for (const RankWindow& rank : window.ranks) {
      if (evidence.harmed_after || rank.batches.empty()) continue;
      if (!run_.known.exhaustive)
        check_program(evidence, rank);
      else if (last_fault_ && window.complete() && std::ranges::all_of(window.ranks, is_clean))
        check_applied(evidence, rank);
    }
    for (const RankWindow& rank : window.ranks) {
      const Ruling& ruling = evidence.ruling(rank);
      if (ruling.judged && run_.known.exhaustive) backing_off_ = ruling.backs_off;
      if (is_disturbed(rank)) last_fault_ = window.index;
      if (rank.ending && rank.rank == run_.end.rank) end_ = window.at(rank);
      for (const history::FaultFired& fault : rank.faults) killed_ = killed_ || fault.kind == FaultKind::rank_kill;
    }
    poisoned_ = evidence.harmed_after;
  }

  void on_end() override {
    if (backing_off_) set_evidence(0);
    if (run_.is_main && run_.end.outcome == Outcome::crashed && !killed_ && !poisoned_) check_crash();
    if (applied_again_ || idle_windows_ < kWindowsToRecover || is_overflowing_ || run_.survey.harmed_after ||
        was_stale_)
      return;
    found(kNeverAgain, first_idle_, idle_source_,
          fmt::format("nothing was applied in the {} batches after the fault in batch {} had passed{}",
                      run_.survey.batches() - 1 - *run_.survey.last_fault, *run_.survey.last_fault,
                      last_was_bad_ ? ": they all turned non-finite too" : ""));
  }

  void check_crash() {
    const Survey& survey = run_.survey;
    if (run_.known.exhaustive && last_fault_) {
      found(kCrash, end_, "",
            fmt::format("the loop crashed after the fault in window {}: {}", *last_fault_, run_.end.reason));
    } else if (survey.was_preempted()) {
      // A death by a signal has no line.
      if (const history::Source& source = survey.ranks[run_.end.rank].end.source)
        found(kCrashOnSigterm, end_, *source, "the script crashed as it answered SIGTERM: " + run_.end.reason);
    } else if (survey.last_fault && !survey.endless_fault && !survey.relaunched_at) {
      found(kCrash, end_, survey.ranks[run_.end.rank].end.source.value_or(""),
            fmt::format("the script crashed after the fault in batch {}: {}",
                        std::min(*survey.last_fault, end_.batch.value_or(*survey.last_fault)), run_.end.reason));
    }
  }

  void check_applied(const Evidence& evidence, const RankWindow& rank) {
    const Window& window = evidence.window;
    const Ruling& ruling = evidence.ruling(rank);
    if (ruling.stepped) return exercised();
    const bool inherited = ruling.overflow && std::ranges::any_of(window.ranks, [](const RankWindow& any) {
                             return any.opening_gradient() != nullptr && !any.opening_gradient()->finite();
                           });
    if (ruling.action != Action::apply && !inherited) return;
    found(inherited ? kStaleGradient : kNeverAgain, window.at_start(rank), "",
          fmt::format("window {} was clean and was skipped after the fault in window {}{}", window.index, *last_fault_,
                      inherited ? ": it began with a non-finite gradient left over" : ""));
  }

  void check_program(const Evidence& evidence, const RankWindow& rank) {
    const Window& window = evidence.window;
    if (run_.is_main && rank.stopped() && !evidence.ruling(rank).stop) check_stop(window, rank);
    if (!run_.survey.last_fault || evidence.before_faults) return;
    if (!rank.applied) check_stale(window, rank);
    if (rank.batches.front().number() <= *run_.survey.last_fault) return;
    if (rank.applied) exercised();
    applied_again_ = applied_again_ || rank.applied;
    // An optimizer may have had its turn, as in the first of several folds.
    const bool is_due = run_.clean.end.cut
                            ? run_.profile.last_applied + 2 * run_.profile.usual_size >= run_.clean.batches
                            : rank.batches.back().number() <= run_.profile.last_applied;
    const bool has_begun =
        !run_.profile.samples.empty() && rank.batches.back().number() >= run_.profile.samples[0].where.batch;
    if (rank.rank > 0 || rank.size() < run_.profile.usual_size || !is_due || !has_begun) return;
    if (idle_windows_++ == 0) {
      first_idle_ = window.at_start(rank);
      idle_source_ = rank.batches.front().loss_source();
    }
    last_was_bad_ = rank.batches.back().bad();
    is_overflowing_ = rank.scale != 1 && !rank.batches.back().bad_loss() && window.troubled();
  }

  /// A whole window's worth of sound batches, thrown away with a bad gradient from before them.
  void check_stale(const Window& window, const RankWindow& rank) {
    const std::int64_t usual = run_.profile.usual_size;
    if (!rank.gradient && rank.size() < usual) return;
    const std::size_t from = rank.batches.size() - std::min(usual, rank.size());
    const history::Summary* opening = rank.opening_gradient(from);
    const bool troubled = std::ranges::any_of(window.ranks, [&](const RankWindow& any) {
      return std::ranges::any_of(any.batches, [&](const BatchRecord& batch) {
        return batch.number() >= rank.batches[from].number() && batch.troubled();
      });
    });
    // In a window that a leaking tail has made long, the bad batch is the window's own.
    const bool leaks =
        run_.profile.tail && (run_.profile.tail->kind == Tail::leak || run_.profile.tail->kind == Tail::span);
    const bool follows_tail = rank.batches[from].first_of_epoch || rank.crosses_epochs() ||
                              (!run_.survey.knows_epochs && rank.size() > usual);
    if (opening == nullptr || opening->finite() || troubled || (leaks && follows_tail)) return;
    was_stale_ = true;
    const auto pass =
        std::ranges::find_if(rank.batches[from].passes, [](const Pass& any) { return any.backward.has_value(); });
    found(kStaleGradient, window.at(rank),
          rank.gradient || pass == rank.batches[from].passes.end() ? rank.step_source()
                                                                   : pass->backward->source.value_or(""),
          fmt::format("the clean batches up to {} were thrown away: their window began with a non-finite gradient left "
                      "over from an earlier one",
                      rank.batches.back().number()));
  }

  void check_stop(const Window& window, const RankWindow& rank) {
    bool overflowed = false;
    for (const RankWindow& any : window.ranks) {
      for (const BatchRecord& batch : any.batches) {
        if (batch.bad_loss() || batch.has_fault({FaultKind::nan_grad, FaultKind::inf_grad, FaultKind::nan_activation,
                                                 FaultKind::loss_spike}))
          return;
        overflowed = overflowed || batch.bad_gradient;
      }
    }
    if (!overflowed || run_.survey.was_preempted() || run_.survey.endless_fault || !run_.known.can_back_off(rank.scale))
      return;
    found(kOverflowStops, window.at_culprit(rank),
          run_.survey.ranks[rank.rank].end.source.value_or(rank.batches.back().loss_source()),
          fmt::format(
              "a routine fp16 overflow ended the run in window {}, at a loss scale of {:g} that could still back off{}",
              window.index, rank.scale, run_.end.reason.empty() ? "" : ": " + run_.end.reason));
  }

  std::optional<std::int64_t> last_fault_;  ///< Its window.
  Location end_;
  bool backing_off_ = false;
  bool killed_ = false;
  bool poisoned_ = false;
  // Of a program, after its last fault.
  std::int64_t idle_windows_ = 0;
  Location first_idle_;
  std::string idle_source_;
  bool applied_again_ = false;
  bool last_was_bad_ = false;
  bool is_overflowing_ = false;
  bool was_stale_ = false;
};

}  // namespace

Property recovers() {
  return {"recovers",
          "safety",
          "After a passing fault, clean windows are applied again, unless the run stopped on purpose.",
          "A window after a fault is clean if its own losses and gradients are finite. A crash after a fault, a kill "
          "aside, is a violation too, and so is a stop for an fp16 overflow that the scale could have backed off from. "
          "Exercised by such a window, unless the run ends while its scale is backing off.",
          "clear the gradient on the path that skips, too",
          {make_check<Recovers>},
          "a fault that the run survives"};
}

}  // namespace misstep::checker

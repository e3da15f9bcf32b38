#include <fmt/format.h>

#include <algorithm>

#include "harness/checker/property.h"
#include "harness/support/text.h"

namespace misstep::checker {
namespace {

constexpr Cause kNeverRun{"never-run"};
constexpr Cause kTailApplied{"tail"};
constexpr Cause kSamplesTwice{"twice"};
constexpr Cause kUsedTwice{
    .name = "used-twice", .fix = "clear the gradient after every step, on every path", .name_in_trainer = "stale"};
constexpr Cause kLost{"lost", "clear the gradient once for each window, after its step, and not before each batch"};
constexpr Cause kDroppedTail{"dropped-tail", "also step after an epoch's last batch", Gravity::choice, "tail"};
constexpr Cause kBadLossNotAsDeclared{
    .name = "bad-loss-not-as-declared", .fix = "change the loop, or `bad_loss`", .name_in_trainer = "entered"};
constexpr Cause kUnapplied{
    .name = "unapplied", .fix = "step after every sound window, on every path", .gravity = Gravity::choice, .since = 2};
constexpr Cause kWipedWindow{
    .name = "wiped-window",
    .fix = "leave the gradient alone when a batch is skipped before its backward pass, or drop the whole window",
    .gravity = Gravity::choice,
    .key = "bad_loss",
    .since = 2};
constexpr Cause kPartialGradient{.name = "partial-gradient",
                                 .fix = "clear the gradient after a backward pass that failed, and drop its window",
                                 .gravity = Gravity::choice,
                                 .key = "oom",
                                 .since = 2};
constexpr Cause kOutlastsClear{
    .name = "outlasts-clear",
    .fix = "run the window's last backward pass with its reduction before `zero_grad()`, which reaches only the shards",
    .since = 3};
constexpr Cause kNeverMoves{
    .name = "never-moves",
    .fix = "give the optimizer the parameters that the loss uses, and a learning rate above zero",
    .gravity = Gravity::choice,
    .since = 2};

class BatchUsedOnce : public Check {
 public:
  using Check::Check;

 private:
  void on_window(const Evidence& evidence) override {
    const Window& window = evidence.window;
    if (run_.calendar != nullptr) check_calendar(evidence);
    if (evidence.harmed_before || !window.complete()) return;
    // Ranks that a fault has put out of step mix up their windows, which the properties of ranks report.
    out_of_step_ = out_of_step_ || (!run_.known.exhaustive && !evidence.before_faults && !window.in_step());
    for (const RankWindow& rank : window.ranks) {
      check_window(evidence, rank);
      if (!evidence.is_common_update() || out_of_step_ || (!run_.known.exhaustive && evidence.harmed_after)) continue;
      const bool measured = admit(window, rank);
      if (measured) exercised();
      if (rank.weights.stale &&
          (measured || (!run_.known.exhaustive && rank.gradient->held.finite() && !rank.weights.composition.broken_at)))
        report_stale(window, rank);
      if (measured) run_.known.exhaustive ? check_samples(evidence, rank) : check_clearings(evidence, rank);
    }
    if (evidence.rulings.tail && evidence.rulings.tail->kind == Tail::drop && evidence.before_faults)
      check_dropped_tail(window);
  }

  void on_end() override {
    if (run_.calendar != nullptr && on_calendar_ && run_.end.outcome == Outcome::completed &&
        next_batch_ < run_.calendar->batches()) {
      found(kNeverRun, {.batch = next_batch_}, "",
            fmt::format("the run completed without batches {} to {}", next_batch_, run_.calendar->batches() - 1));
    }
    const OptimizerProfile& profile = run_.profile;
    // Bad values that cost every window, and a gradient that is always cleared, are reported as such.
    if (profile.calls > profile.skipped && !profile.weights_moved && !run_.findings.has_error("batch-used-once")) {
      found(kNeverMoves, {.rank = 0}, step_source_,
            fmt::format("the weights never move: {} of the clean run left every one as it was",
                        counted(profile.calls, "optimizer step")));
      if (run_.is_main) inconclusive("the clean run's weights never move, so no update could be verified");
    }
  }

  void check_calendar(const Evidence& evidence) {
    const Window& window = evidence.window;
    next_batch_ = evidence.rulings.declared.last + 1;
    if (const auto& missing = evidence.rulings.missing_batch) {
      found(kNeverRun, *missing, "", fmt::format("batch {} was not run in window {}", *missing->batch, window.index));
    }
    on_calendar_ = on_calendar_ && !evidence.rulings.missing_batch && !evidence.rulings.stray_batch;
    for (const RankWindow& rank : window.ranks) {
      for (const history::FaultFired& fault : rank.faults)
        on_calendar_ = on_calendar_ && fault.kind != FaultKind::rank_short;
      const bool left_open = rank.ending == history::Ending::completed && !rank.end && !rank.batches.empty();
      if (on_calendar_ && left_open && evidence.rulings.declared.steps) {
        found(kUnapplied, window.at(rank), "",
              fmt::format("the run completed without closing window {}", window.index));
      }
    }
  }

  /// What can be told without the weights, which a skipped or non-finite window does not have.
  void check_window(const Evidence& evidence, const RankWindow& rank) {
    const Window& window = evidence.window;
    const Ruling& ruling = evidence.ruling(rank);
    if (rank.gradient) step_source_ = rank.step_source();
    const bool is_echo = !run_.known.exhaustive && (!evidence.before_faults || !run_.profile.weights_moved);
    if (ruling.action == Action::apply && !ruling.stepped && !is_echo) {
      found(kUnapplied, window.at(rank), step_source_,
            fmt::format("window {} was sound and was never applied", window.index));
    }
    if (ruling.action == Action::discard && rank.applied) {
      found(
          kTailApplied, window.at(rank), "",
          fmt::format("window {} was applied, and `tail: {}` leaves it out", window.index, name_of(run_.policy.tail)));
    }
    for (const Answers::ToBadLoss& answer : ruling.answers.bad_losses)
      check_bad_loss(window.at(rank, *answer.batch), rank, answer);
    if (!run_.known.exhaustive) {
      check_unreduced(window, rank);
      return check_failed_passes(window, rank);
    }
    if (!ruling.overflow) return;
    const history::Summary* opening = rank.opening_gradient();
    if (opening != nullptr && !opening->finite() && rank.applied) report_stale(window, rank);
    for (std::size_t b = 0; b < rank.batches.size(); ++b) {
      if (!ruling.accepted[b] && rank.batches[b].bad_gradient) report_entered(window, rank, rank.batches[b]);
    }
  }

  /// A loop may clear before each batch to no effect, and its windows are then the usual ones.
  void check_unreduced(const Window& window, const RankWindow& rank) {
    const Pass* pass = rank.outlasted_clear();
    if (pass == nullptr || !rank.applied || rank.size() <= run_.profile.usual_size) return;
    const std::string total = fmt::format(", which has a total weight of {:.3g}", rank.weights.total());
    found(kOutlastsClear, {rank.rank, window.index, pass->contribution->batch}, pass->backward->cleared_at.value_or(""),
          fmt::format("`zero_grad()` before batch {} left the gradient that had not been reduced yet, and that entered "
                      "the next update{}",
                      pass->contribution->batch, rank.weights.measured ? total : ""));
  }

  void check_failed_passes(const Window& window, const RankWindow& rank) {
    for (const BatchRecord& batch : rank.batches) {
      for (const Pass& pass : batch.passes) {
        const Contribution* own = pass.contribution.get();
        if (!rank.applied || own == nullptr || own->completed || !own->used) continue;
        found(kPartialGradient, window.at(rank, batch), pass.backward->source.value_or(""),
              fmt::format("batch {}'s backward pass failed halfway, and the part of its gradient that it had stored "
                          "entered the update",
                          batch.number()));
      }
    }
  }

  void check_bad_loss(const Location& where, const RankWindow& rank, const Answers::ToBadLoss& answer) {
    const BadLoss declared = run_.policy.bad_loss;
    if (!run_.is_main || !checks("bad_loss") || std::ranges::count(answer.fits, declared) > 0) return;
    found(kBadLossNotAsDeclared, where, answer.batch->loss_source(),
          fmt::format("batch {}'s loss was not finite and {}, which is not `bad_loss: {}`", *where.batch,
                      answer.entered                  ? "its gradient entered the window"
                      : declared == BadLoss::backward ? "it had no backward pass"
                      : rank.applied                  ? "its window was applied"
                                                      : "its whole window was dropped",
                      name_of(declared)));
  }

  /// The parts of each batch that the policy keeps must cover it once.
  void check_samples(const Evidence& evidence, const RankWindow& rank) {
    for (const RankWindow& source : evidence.window.ranks) {
      for (std::size_t b = 0; b < source.batches.size(); ++b) {
        const BatchRecord& batch = source.batches[b];
        if (!evidence.ruling(source).accepted[b]) {
          if (rank.weights.of(source.rank, batch) != 0) report_entered(evidence.window, source, batch);
          continue;
        }
        std::int64_t next_sample = 0;
        bool twice = false;
        bool gap = false;
        for (const Pass& pass : batch.passes) {
          if (rank.weights.of(pass) == 0 && !(pass.ran_backward() && pass.forward.units == 0)) continue;
          twice = twice || pass.forward.first_sample < next_sample;
          gap = gap || pass.forward.first_sample > next_sample;
          next_sample = pass.forward.first_sample + pass.forward.samples;
        }
        const Location where = evidence.window.at(source, batch);
        if (twice) {
          found(kSamplesTwice, where, "", fmt::format("samples of batch {} entered the update twice", batch.number()));
        } else if (gap || next_sample != batch.batch.samples) {
          found(
              kLost, where, "",
              fmt::format("{}batch {} never reached the update", next_sample > 0 ? "a part of " : "", batch.number()));
        }
      }
    }
  }

  /// A program's batch may have passes that are meant to be cleared, so only those of the losses that it follows count.
  void check_clearings(const Evidence& evidence, const RankWindow& rank) {
    const Window& window = evidence.window;
    const bool all_lost = run_.profile.followed_sites.empty() && !rank.weights.has_gradient();
    // A loop that clears everything before its step has skipped the window, which is its choice.
    if (!all_lost && !rank.weights.has_gradient()) return;
    for (const BatchRecord& batch : rank.batches) {
      for (const Pass& pass : batch.passes) {
        if (!pass.contribution || !pass.contribution->cleared || batch.troubled()) continue;
        const Contribution::Clearing& clearing = *pass.contribution->cleared;
        const bool fed_the_batch = rank.weights.of(rank.rank, batch) != 0 || rank.size() == 1;
        const bool is_anothers = run_.profile.others_sites.contains(pass.contribution->site);
        if (!all_lost && (fed_the_batch || is_anothers) && !run_.profile.follows(*pass.contribution)) continue;
        const std::string source = clearing.source.value_or(pass.backward->source.value_or(""));
        if (window.quiet) {
          found(kLost, window.at(rank, batch), source,
                fmt::format("batch {}'s gradient was lost: it was cleared before the step of window {}", batch.number(),
                            window.index));
        } else if (const BatchRecord* skipped = harmless_skip_before(window, rank, clearing.noticed_at);
                   skipped != nullptr && skipped->number() > batch.number()) {
          found(kWipedWindow, window.at(rank, batch), source,
                fmt::format("skipping batch {} also cleared the sound gradient of batch {}, and window {} was then "
                            "applied with a total weight of {:.3g}",
                            skipped->number(), batch.number(), window.index, rank.weights.total()));
        }
      }
    }
  }

  /// The batch just before `noticed_at`, if its loss was bad and nothing had spoilt the gradient, so that no clearing
  /// was needed.
  static const BatchRecord* harmless_skip_before(const Window& window, const RankWindow& rank,
                                                 std::int64_t noticed_at) {
    const bool spoilt = has_bad_pass(window) || std::ranges::any_of(window.ranks, &RankWindow::out_of_memory);
    const BatchRecord* batch = rank.find(noticed_at - 1);
    return !spoilt && batch != nullptr && batch->bad_loss() && !batch->gave_gradient ? batch : nullptr;
  }

  void check_dropped_tail(const Window& window) {
    const RankWindow& rank = window.ranks[0];
    const bool declared = checks("tail");
    // At the run's end a tail that would leak or span has nowhere to go.
    if (declared && (run_.policy.tail == Tail::drop || (rank.ending && run_.policy.tail != Tail::step))) return;
    found(kDroppedTail, window.at(rank), step_source_.empty() ? rank.batches.back().loss_source() : step_source_,
          fmt::format("the tail is dropped: the epoch's last {} never reached an update{}",
                      counted(rank.size(), "batch", "batches"),
                      declared ? fmt::format("; `tail: {}` is declared", name_of(run_.policy.tail)) : ""));
  }

  void report_stale(const Window& window, const RankWindow& rank) {
    if (run_.known.exhaustive) {
      return found(kUsedTwice, window.at_start(rank), "",
                   fmt::format("a gradient left over from before window {} entered its update", window.index));
    }
    found(kUsedTwice, window.at(rank), rank.step_source(),
          fmt::format("batch {}'s gradient was used twice: in window {}, and again in window {}",
                      rank.weights.stale->batch, rank.weights.stale->window, window.index));
  }

  void report_entered(const Window& window, const RankWindow& rank, const BatchRecord& batch) {
    found(kBadLossNotAsDeclared, window.at(rank, batch), "",
          fmt::format("the policy drops batch {}, and its gradient entered the window", batch.number()));
  }

  std::int64_t next_batch_ = 0;
  bool on_calendar_ = true;
  bool out_of_step_ = false;
  std::string step_source_;
};

}  // namespace

Property batch_used_once() {
  return {
      "batch-used-once",
      "policy",
      "A batch enters exactly one update, unless the policy drops it.",
      "The ledger shows which backward passes are in each update, and whether the gradient was clear when the "
      "window opened. The parts of a split batch must cover it once. Exercised by any update with a finite gradient.",
      "clear the gradient once per window, on every path that ends one",
      {make_check<BatchUsedOnce>},
      "an update with a finite gradient"};
}

}  // namespace misstep::checker

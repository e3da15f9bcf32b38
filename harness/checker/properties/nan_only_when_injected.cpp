#include <fmt/format.h>

#include <algorithm>

#include "harness/checker/property.h"

namespace misstep::checker {
namespace {

constexpr std::string_view kGuardIt = "guard the operation that made it, or compute that part in fp32";
constexpr Cause kOwnBadLoss{"loss", kGuardIt};
constexpr Cause kOwnBadGradient{"gradient", kGuardIt};
constexpr Cause kOwnBadLossSkipped{"loss", kGuardIt, Gravity::choice};
constexpr Cause kOwnBadGradientSkipped{"gradient", kGuardIt, Gravity::choice};
/// More back-offs than this take any usual scale below 1.
constexpr std::int64_t kMostBackOffs = 24;
/// Fewer windows do not show that most are lost.
constexpr std::int64_t kFewestWindowsOfStall = 3;

class NanOnlyWhenInjected : public Check {
 public:
  using Check::Check;

 private:
  /// A value that turned non-finite by itself, and what came of it.
  struct Suspect {
    Location where;
    bool in_forward = false;
    bool may_be_overflow = false;
    bool entered = false;
    std::string origin;
    std::string source;
    std::int64_t windows = 0;
    std::int64_t lost_windows = 0;
  };

  void on_window(const Evidence& evidence) override {
    const Window& window = evidence.window;
    if (!run_.is_main || evidence.harmed_before || spiked_) return;
    for (const RankWindow& rank : window.ranks) {
      scale_drifted_ = scale_drifted_ || rank.scale_drifted;
      for (const BatchRecord& batch : rank.batches) {
        // What comes after a program's first fault is for `recovers` to judge.
        if (run_.survey.before_faults(batch.number())) check(window, rank, batch);
      }
    }
    if (suspect_ && evidence.before_faults) follow(window.ranks[0]);
    for (const RankWindow& rank : window.ranks) {
      const Ruling& ruling = evidence.ruling(rank);
      if (ruling.judged && run_.known.exhaustive) backing_off_ = ruling.backs_off;
      const auto has_spike = [](const BatchRecord& batch) {
        return batch.has_fault({FaultKind::grad_overflow, FaultKind::loss_spike});
      };
      // A spike that was applied whole may blow up any later batch, and a fault did put it there.
      spiked_ = spiked_ || (rank.applied && !run_.policy.clip_norm && std::ranges::any_of(rank.batches, has_spike));
    }
  }

  void on_end() override {
    const bool still_backing_off = suspect_ && suspect_->may_be_overflow && suspect_->windows <= kMostBackOffs;
    if (backing_off_ || still_backing_off) return set_evidence(0);
    if (!suspect_) return;
    const Suspect& suspect = *suspect_;
    const bool poisons = run_.survey.harmed_after && run_.survey.before_faults(*run_.survey.harmed_after);
    const bool ends_the_run = run_.end.outcome != Outcome::completed && !run_.survey.first_fault;
    const bool stalls = suspect.windows >= kFewestWindowsOfStall && suspect.lost_windows * 2 > suspect.windows;
    const std::string fate =
        poisons        ? "it reached the weights"
        : ends_the_run ? "the run did not survive it"
        : stalls ? fmt::format("{} of the {} windows from there on were lost", suspect.lost_windows, suspect.windows)
        : suspect.entered ? "its batch was applied"
                          : "the script skipped it";
    const bool harms = poisons || ends_the_run || stalls || suspect.entered;
    found(suspect.in_forward ? (harms ? kOwnBadLoss : kOwnBadLossSkipped)
                             : (harms ? kOwnBadGradient : kOwnBadGradientSkipped),
          suspect.where, suspect.source, fmt::format("{}, and {}", describe_suspect(suspect), fate));
  }

  static std::string describe_suspect(const Suspect& suspect) {
    return fmt::format("batch {}'s {} turned non-finite by itself{}{}", *suspect.where.batch,
                       suspect.in_forward ? "loss" : "gradient", suspect.in_forward ? "" : " under a finite loss",
                       suspect.origin);
  }

  [[nodiscard]] std::string origin_of(const std::optional<history::NonFinite>& first) const {
    if (!first) return "";
    if (run_.known.exhaustive)
      return (first->module ? ", first in " + *first->module : "") + (first->op ? " (" + *first->op + ")" : "");
    return first->op ? fmt::format(", first in {}{}", *first->op,
                                   first->module && first->module != "loss" ? " of " + *first->module : "")
                     : "";
  }

  void check(const Window& window, const RankWindow& rank, const BatchRecord& batch) {
    if (batch.has_loss()) exercised();
    const auto& first = batch.first_nonfinite;
    const bool exhaustive = run_.known.exhaustive;
    const bool in_forward = batch.bad_loss() || (!exhaustive && first && first->phase == Phase::forward);
    if (in_forward ? batch.bad_loss_injected()
                   : !(exhaustive ? batch.bad_gradient : batch.bad()) || batch.bad_gradient_injected())
      return;
    // A scale that a program keeps by hand is not seen, and may back off too.
    const bool has_scale =
        run_.known.can_back_off(batch.batch.scale) || scale_drifted_ ||
        (!exhaustive && batch.batch.scale == 1 && run_.clean.precision == Precision::fp16 && !run_.survey.harmed_after);
    const bool entered = rank.applied && std::ranges::any_of(batch.passes, [](const Pass& pass) {
                           return pass.contribution && pass.contribution->used && !pass.contribution->empty;
                         });
    const Suspect suspect{window.at(rank, batch),
                          in_forward,
                          !in_forward && batch.bad_gradient && has_scale,
                          entered,
                          origin_of(first),
                          first && first->source ? *first->source : batch.loss_source()};
    if (exhaustive) {
      if (!suspect.may_be_overflow)
        found(in_forward ? kOwnBadLoss : kOwnBadGradient, suspect.where, "", describe_suspect(suspect));
    } else if (!suspect_ ||
               (suspect_->may_be_overflow && !suspect.may_be_overflow && suspect_->windows <= kMostBackOffs) ||
               (suspect.where.batch < suspect_->where.batch && !suspect.may_be_overflow)) {
      suspect_ = suspect;
    }
  }

  void follow(const RankWindow& rank) {
    ++suspect_->windows;
    suspect_->lost_windows += rank.applied ? 0 : 1;
    if (suspect_->may_be_overflow && rank.applied && suspect_->windows > 1) suspect_.reset();
  }

  std::optional<Suspect> suspect_;
  bool backing_off_ = false;
  bool spiked_ = false;
  bool scale_drifted_ = false;
};

}  // namespace

Property nan_only_when_injected() {
  return {"nan-only-when-injected",
          "safety",
          "Nothing turns non-finite unless a fault put it there.",
          "Every loss and every batch's gradient is tested. An fp16 overflow that backing off clears is excused, and a "
          "degenerate batch excuses nothing. Not exercised if the run ends while its scale is backing off.",
          "guard the operation that `first_nonfinite` points to, or compute it in fp32",
          {make_check<NanOnlyWhenInjected>},
          "batches before any fault, and a loss scale that has settled"};
}

}  // namespace misstep::checker

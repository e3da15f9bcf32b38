#include <fmt/format.h>

#include <utility>

#include "harness/checker/property.h"
#include "harness/support/text.h"

namespace misstep::checker {
namespace {

constexpr Cause kSavesNotAsDeclared{
    .name = "not-as-declared", .fix = "change the loop, or what `checkpoint` declares", .since = 2};

class ResumeIdentical : public Check {
 public:
  using Check::Check;

 private:
  void on_window(const Evidence& evidence) override {
    const RankWindow& rank = evidence.window.ranks[0];
    troubled_ = troubled_ || !evidence.window.quiet;
    if (run_.known.exhaustive || !run_.is_main || troubled_ || !run_.known.declares("checkpoint")) return;
    unsaved_ += rank.applied ? 1 : 0;
    // A save at the run's end is beside the schedule.
    if (!rank.ending) check_saves(evidence.window, rank);
  }

  void on_end() override {
    const Resumption& resumption = run_.resumption;
    if (!run_.is_main) return;
    set_evidence(resumption.windows_compared);
    for (const Resumption::Flaw& flaw : resumption.flaws) found(flaw.cause, flaw.where, flaw.source, flaw.message);
    if (!resumption.doubt.empty()) inconclusive(resumption.doubt);
    if (!resumption.not_tested.empty()) run_.findings.add_not_tested(resumption.not_tested);
    // With a rerun, this is for rerun-identical to report.
    if (resumption.nondeterministic && run_.history.run(history::Role::rerun) == nullptr) {
      inconclusive("the run differed from the unbroken one even before the restart");
    }
  }

  void check_saves(const Window& window, const RankWindow& rank) {
    const std::optional<CheckpointPolicy>& declared = run_.policy.checkpoint;
    const auto differs = [&](const std::string& what) {
      found(kSavesNotAsDeclared, window.at(rank),
            rank.saves.empty() ? rank.step_source() : rank.saves[0].checkpoint.source.value_or(""), what);
    };
    if (!declared) {
      if (checks("checkpoint") && !rank.saves.empty())
        differs(fmt::format("a checkpoint was saved in window {}, and `checkpoint` is declared as null", window.index));
      return;
    }
    const bool is_due = rank.applied && unsaved_ == declared->every;
    if ((is_due || !rank.saves.empty()) && checks("checkpoint.every") && is_due == rank.saves.empty()) {
      differs(fmt::format("{} checkpoint was saved after {}, and `checkpoint.every` is declared as {}",
                          is_due ? "no" : "a", counted(unsaved_, "window"), declared->every));
    }
    for (const Save& save : rank.saves) {
      const std::optional<std::int64_t>& kept = save.checkpoint.kept;
      unsaved_ = 0;
      if (kept && checks("checkpoint.keep") && *kept != std::min(++saves_, declared->keep))
        differs(fmt::format("after save number {}, {} there, and `checkpoint.keep` is declared as {}", saves_,
                            counted(*kept, "checkpoint was", "checkpoints were"), declared->keep));
    }
  }

  bool troubled_ = false;
  std::int64_t unsaved_ = 0;
  std::int64_t saves_ = 0;
};

}  // namespace

Property resume_identical() {
  return {"resume-identical",
          "safety",
          "A run that was restarted ends as one that was not: weights, scale, patience, data order, randomness.",
          "The scenario is also run without its restarts, and every window of the two is compared, bit for bit, or "
          "within the noise of a script that differs from its own rerun. The run must also resume from its last good "
          "checkpoint. Exercised by a `restart` that fires.",
          "save all that the loop carries from one window to the next, to a new file that is renamed once it is whole",
          {make_check<ResumeIdentical>},
          "a restart, which `misstep test` makes with --resume"};
}

}  // namespace misstep::checker

#include "harness/checker/reaction.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>

#include "harness/support/text.h"

namespace misstep::checker {
namespace {

/// By cause. A description that left one of these out would contradict its finding.
constexpr auto kHarms = std::to_array<std::pair<std::string_view, std::string_view>>({
    {"weights", "poisons the weights"},
    {"update", "poisons the weights"},
    {"rolled-back", "poisons the weights and rolls them back"},
    {"buffers", "poisons the buffers"},
    {"EMA", "poisons the EMA"},
    {"checkpoint", "saves a non-finite checkpoint"},
    {"never-backs-off", "never lowers the scale"},
    {"stale-gradient", "keeps the bad gradient"},
    {"never-again", "applies nothing more"},
    {"wiped-window", "clears the window so far"},
    {"carried-window", "skips the window's step too"},
    {"state", "steps without a sound gradient"},
    {"parted", "lets the ranks part"},
    {"shard-skipped", "updates only some shards"},
    {"scaler-of-shard", "updates only some shards"},
    {"outlasts-clear", "keeps the unreduced gradient"},
});

}  // namespace

void Reaction::see(const Evidence& evidence, bool is_main) {
  const Window& window = evidence.window;
  const RankWindow& rank = window.ranks[0];
  bad_losses_.resize(window.ranks.size());
  for (const RankWindow& any : window.ranks) {
    if (is_main && !any.repeats_batch)
      bad_losses_[any.rank] += std::ranges::count_if(any.batches, &BatchRecord::bad_loss);
  }
  if (is_main && evidence.rulings.over_skip && !evidence.before_faults && !schedule_)
    schedule_ = evidence.rulings.over_skip->schedule;
  if (!survey_.first_fault || rank.find(*survey_.first_fault) == nullptr || !rank.closed) return;
  // With several optimizers, the one whose gradient was struck.
  if (!is_main && (!was_applied_ || rank.applied)) return;
  const auto struck = std::ranges::find_if(window.ranks, [&](const RankWindow& any) {
    return any.find(*survey_.first_fault) != nullptr && any.find(*survey_.first_fault)->disturbed();
  });
  const BatchRecord& batch = *(struck != window.ranks.end() ? *struck : rank).find(*survey_.first_fault);
  const bool dropped = !batch.gave_gradient || (batch.bad_gradient && (!rank.gradient || rank.weights.measured));
  was_applied_ = rank.applied;
  of_window_ = rank.applied                  ? (rank.weights.composition.repaired ? "clears the bad values and steps"
                                                : dropped                         ? "drops the batch"
                                                                                  : "applies the window")
               : dropped && rank.size() == 1 ? "drops the batch"
                                             : "skips the window";
  if (rank.scale_after < rank.scale)
    of_window_ += rank.scale_after * 2 == rank.scale ? ", halves the scale" : ", lowers the scale";
}

std::string Reaction::describe_stop() const {
  const std::int64_t bad_losses = bad_losses_.empty() ? 0 : std::ranges::max(bad_losses_);
  const std::int64_t batches = survey_.batches() - *survey_.first_fault;
  return bad_losses > 1                      ? fmt::format("stops at non-finite loss number {}", bad_losses)
         : batches > survey_.main_size() + 1 ? fmt::format("stops after {} batches", batches)
                                             : "stops at once";
}

std::string Reaction::describe(const Result& result) const {
  if (!result.restarts.empty()) {
    const auto flaw = std::ranges::find(result.findings, "resume-identical", &Finding::property);
    return flaw == result.findings.end()    ? (result.restarts[0].resumed_at ? "resumes" : "")
           : flaw->cause == "cannot-resume" ? "cannot resume"
           : flaw->cause == "randomness"    ? "resumes with other random numbers"
                                            : "resumes without all of its state";
  }
  if (!survey_.first_fault && survey_.metrics_struck > 0) {
    if (result.outcome == Outcome::deadlock) return "hangs";
    return end_.cut ? "goes on" : "ends after " + counted(survey_.metrics_struck, "such evaluation");
  }
  if (!survey_.first_fault || survey_.batches() == 0) return "";
  const auto harm = std::ranges::find_if(kHarms, [&](const auto& known) {
    return std::ranges::any_of(result.findings, [&](const Finding& finding) {
      return finding.cause == known.first && finding.where.batch >= *survey_.first_fault - survey_.main_size();
    });
  });
  const std::string first = harm != kHarms.end() ? std::string(harm->second) + ", then " : "";
  switch (*result.outcome) {
    case Outcome::stopped:
      return first + describe_stop() + (end_.stopped_alone ? ", on one rank alone" : "");
    case Outcome::out_of_memory:
      return "ends with that error";
    case Outcome::deadlock:
      return "hangs";
    case Outcome::crashed:
      return first + "crashes";
    case Outcome::timeout:
      return "times out";
    default:
      break;
  }
  if (harm != kHarms.end() && harm->second == kHarms[0].second) return "poisons the weights, and goes on";
  std::string text = survey_.endless_fault ? "does not stop" : of_window_.empty() ? "goes on" : of_window_;
  if (schedule_ && !survey_.endless_fault)
    text += schedule_ == OnSkipPolicy::Schedule::advance ? ", advances the schedule" : ", holds the schedule";
  return harm != kHarms.end() ? fmt::format("{}, and {}", text, harm->second) : text;
}

}  // namespace misstep::checker

// The part of patience-exact that is about the validation metric.

#include <fmt/format.h>

#include <algorithm>

#include "harness/checker/property.h"
#include "harness/support/text.h"

namespace misstep::checker {
namespace {

constexpr Cause kNanResetsPatience{.name = "nan-resets-patience",
                                   .fix = "reset the count only if the metric is better, as in `if loss < best`",
                                   .gravity = Gravity::choice,
                                   .since = 3};
constexpr Cause kTieResetsPatience{.name = "tie-resets-patience",
                                   .fix = "reset the count only if the metric is strictly better",
                                   .gravity = Gravity::choice,
                                   .since = 3};
/// The first NaN, or the first tie, may be let pass.
constexpr std::int64_t kEvaluationsOfGrace = 1;
constexpr Cause kEarlyStopNotAsDeclared{
    .name = "early-stop-not-as-declared", .fix = "change the loop, or `early_stop`", .since = 3};

class EarlyStopping : public Check {
 public:
  using Check::Check;

 private:
  /// When the built-in trainer must stop is in its rulings.
  void on_window(const Evidence& evidence) override {
    const Window& window = evidence.window;
    if (!run_.policy.early_stop || !evidence.rulings.evaluation_due) return;
    if (evidence.rulings.validation_loss) return exercised();
    const auto goes_on = [](const RankWindow& rank) {
      return rank.closed && rank.ending.value_or(history::Ending::completed) == history::Ending::completed;
    };
    if (std::ranges::all_of(window.ranks, goes_on))
      found(kEarlyStopNotAsDeclared, window.at(window.ranks[0]), "",
            fmt::format("no evaluation followed window {}", window.index));
  }

  /// A program has early stopping if it ends sooner under a metric that gets worse than it does here, or when clean.
  void on_end() override {
    const history::History* worsened = run_.history.run(history::Role::worsened);
    if (!run_.is_main || worsened == nullptr || !run_.survey.endless_fault) return;
    const RunEnd end = find_run_end(*worsened, std::max(worsened->ranks(), 1));
    const Evaluations own = evaluations_of(run_.history);
    const std::int64_t stop = std::ssize(evaluations_of(*worsened).metrics);
    if (!own.first_struck || stop < own.first_struck) return;
    const bool ended = !end.cut && (end.outcome == Outcome::completed || end.outcome == Outcome::stopped);
    const bool ended_early = ended && stop < std::ssize(run_.clean.evaluations.metrics);
    compare_with_declared(own, stop - *own.first_struck + 1, ended_early);
    if (!ended) return;
    if (std::ssize(own.metrics) <= stop + kEvaluationsOfGrace) {
      if (ended_early) set_evidence(1);
      return;
    }
    const bool is_nan = run_.survey.fired.contains(FaultKind::nan_metric);
    const history::Metric& due = own.metrics[stop - 1];
    found(is_nan ? kNanResetsPatience : kTieResetsPatience, {.batch = due.batch}, due.source.value_or(""),
          fmt::format("early stopping ends the run after {} with a worse metric, and it went through {} with {}",
                      counted(stop - *own.first_struck + 1, "evaluation"), run_.survey.metrics_struck,
                      is_nan ? "a NaN" : "the same one"));
  }

  void compare_with_declared(const Evaluations& own, std::int64_t worse, bool ended_early) {
    const std::optional<EarlyStopPolicy>& declared = run_.policy.early_stop;
    const bool has_patience = declared && run_.known.declares("early_stop.patience");
    const std::int64_t patience = has_patience ? std::max<std::int64_t>(declared->patience, 1) : INT64_MAX;
    if ((!ended_early && worse <= patience) || !checks("early_stop")) return;
    // Only the first evaluation is sure to have been the best, with the count at zero after it.
    const bool is_early = !declared || (has_patience && worse < patience && own.first_struck == 2);
    if (!is_early && worse <= patience) return;
    const history::Metric& first = own.metrics[std::min(*own.first_struck, std::ssize(own.metrics)) - 1];
    found(kEarlyStopNotAsDeclared, {.batch = first.batch}, first.source.value_or(""),
          fmt::format("the run {} after {} with a worse metric, and `{}", ended_early ? "stopped" : "had not stopped",
                      counted(worse, "evaluation"),
                      declared ? fmt::format("early_stop.patience` is declared as {}", declared->patience)
                               : "early_stop` is declared as null"));
  }
};

}  // namespace

std::unique_ptr<Check> check_early_stopping(const Run& run, std::string_view property) {
  return make_check<EarlyStopping>(run, property);
}

}  // namespace misstep::checker

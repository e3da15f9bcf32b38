#include <fmt/format.h>

#include <algorithm>

#include "harness/checker/ledger/sketch.h"
#include "harness/checker/properties/accumulation/checks.h"
#include "harness/support/text.h"

namespace misstep::checker {
namespace {

constexpr Cause kStrayBatch{"window"};
constexpr Cause kLeakingTail{"leaking-tail", "also step after an epoch's last batch, or clear the gradient there",
                             Gravity::choice, "tail"};
constexpr Cause kCarriedWindow{"carried-window",
                               "when the batch that is skipped is a window's last, still step or clear the gradient",
                               Gravity::choice};
constexpr Cause kUnexplainedSize{.name = "unexplained-size",
                                 .fix = "step after every `accumulation` batches, as in `(i + 1) % n == 0`",
                                 .gravity = Gravity::choice,
                                 .key = "accumulation",
                                 .since = 2};

/// Less than one more batch in a window of ten may be rounding, or unequal units.
constexpr double kCarriedExcess = 1.1;

class WindowSizes : public Check {
 public:
  using Check::Check;

 private:
  void on_window(const Evidence& evidence) override {
    const Window& window = evidence.window;
    if (const auto& stray = evidence.rulings.stray_batch) {
      found(kStrayBatch, *stray, "",
            fmt::format("batch {} was run in window {}, which should hold batches {} to {}", *stray->batch,
                        window.index, evidence.rulings.declared.first, evidence.rulings.declared.last));
    }
    const RankWindow& rank = window.ranks[0];
    if (run_.known.exhaustive || evidence.harmed_after || !rank.applied || rank.repeats_batch) return;
    const std::int64_t declared = run_.scenario.trainer.accumulation;
    if (run_.is_main && checks("accumulation") && declared != run_.profile.usual_size) {
      return found(kWeightNotAsDeclared, window.at(rank), rank.step_source(),
                   fmt::format("a window has {}, and `accumulation: {}` is declared",
                               counted(run_.profile.usual_size, "batch", "batches"), declared));
    }
    if (!window.quiet) return check_carried(window, rank);
    if (!evidence.before_faults) return;
    evidence.rulings.tail ? check_tail(window, rank, *evidence.rulings.tail) : check_size(window, rank);
  }

  /// A history of format 1 may hold a run with faults and no other, which shows neither the usual size nor the tail.
  [[nodiscard]] bool lacks_clean_run() const { return run_.clean.survey.first_fault.has_value(); }

  /// Whether its total is that of a whole window, as when a loop changes its accumulation and divides accordingly.
  [[nodiscard]] bool is_a_mean(const RankWindow& rank) const {
    const Weighting& usual = run_.profile.weighting;
    return usual.total && rank.weights.measured &&
           nearly_equal(std::abs(rank.weights.total()), *usual.total, usual.tolerance);
  }

  static std::string with_total(const RankWindow& rank) {
    return rank.weights.measured ? fmt::format(" and a total weight of {:.3g}", rank.weights.total()) : "";
  }

  void check_tail(const Window& window, const RankWindow& rank, const TailSeen& tail) {
    const bool declared = checks("tail");
    if (declared ? tail.kind == run_.policy.tail
                 : tail.kind != Tail::leak || (!rank.crosses_epochs() && is_a_mean(rank)))
      return;
    const std::string message =
        tail.kind == Tail::leak
            ? fmt::format("the tail leaks into the next epoch: window {} has {}{}, where others have {}", window.index,
                          counted(rank.size(), "batch", "batches"), with_total(rank), run_.profile.usual_size)
        : tail.kind == Tail::span ? fmt::format("window {} spans two epochs", window.index)
                                  : fmt::format("the tail is applied: window {} has {} of {} batches{}", window.index,
                                                rank.size(), run_.profile.usual_size, with_total(rank));
    found(tail.kind == Tail::leak ? kLeakingTail : kWeightNotAsDeclared, window.at(rank), rank.step_source(),
          declared ? fmt::format("{}; `tail: {}` is declared", message, name_of(run_.policy.tail)) : message);
  }

  void check_size(const Window& window, const RankWindow& rank) {
    // Batches for another optimizer alone do not count, nor do those before this one's turn.
    const std::int64_t own = std::ranges::count_if(rank.batches, &BatchRecord::contributed);
    if (own != rank.size() || own == run_.profile.usual_size || run_.clean.optimizers.size() > 1) return;
    if ((is_a_mean(rank) || lacks_clean_run()) && !run_.known.declares("accumulation")) return;
    found(kUnexplainedSize, window.at(rank), rank.step_source(),
          fmt::format("window {} has {}{}, where others have {}, and it is no epoch's tail", window.index,
                      counted(own, "batch", "batches"), with_total(rank), run_.profile.usual_size));
  }

  /// A loop that skips a window's last batch may jump over its step too.
  void check_carried(const Window& window, const RankWindow& rank) {
    const auto& total = run_.profile.weighting.total;
    const auto where = window.first_trouble();
    const auto size = static_cast<double>(run_.profile.usual_size);
    if (!total || !where || !rank.weights.measured || rank.weights.stale || rank.size() <= run_.profile.usual_size)
      return;
    // The loop did mean to drop those batches, which batch-used-once reports.
    if (rank.outlasted_clear() != nullptr) return;
    // Windows that a skip has shifted meet the epoch's end elsewhere, which is the tail's doing.
    const bool may_leak = run_.profile.tail ? run_.profile.tail->kind == Tail::leak &&
                                                  (rank.crosses_epochs() || !run_.survey.knows_epochs)
                                            : lacks_clean_run() && rank.crosses_epochs();
    if (std::abs(rank.weights.total()) < *total * (may_leak ? (2 * size - 1) / size : 1) * kCarriedExcess) return;
    found(kCarriedWindow, *where, rank.step_source(),
          fmt::format("skipping batch {} skipped its window's step too, so the next update has {} batches and a total "
                      "weight of {:.3g}",
                      *where->batch, rank.weights.of_batch.size(), rank.weights.total()));
  }
};

}  // namespace

std::unique_ptr<Check> check_window_sizes(const Run& run, std::string_view property) {
  return make_check<WindowSizes>(run, property);
}

}  // namespace misstep::checker

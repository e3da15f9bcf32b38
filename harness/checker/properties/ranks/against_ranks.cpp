#include <fmt/format.h>

#include <algorithm>
#include <cmath>

#include "harness/checker/ledger/sketch.h"
#include "harness/checker/properties/ranks/checks.h"
#include "harness/checker/tolerance.h"
#include "harness/checker/windows/window_reader.h"
#include "harness/support/text.h"

namespace misstep::checker {
namespace {

using history::Summary;

constexpr Cause kDependsOnRanks{
    .name = "depends-on-ranks",
    .fix = "make the update the mean over the units of all ranks: reduce once, and divide by their total once",
    .since = 3};

/// An applied window, as it would be on any number of ranks.
struct WholeUpdate {
  Location where;
  std::string source;
  std::int64_t samples = 0;
  std::uint64_t rows = 0;
  bool draws_noise = false;
  Summary gradient;  ///< As the optimizer got it.
  double lr = 0;
  Summary before;
  Summary after;
};

class WholeUpdates {
 public:
  WholeUpdates(const history::History& run, RunEnd end)
      : end_(std::move(end)),
        survey_(survey_run(run, end_, {}, nullptr)),
        reader_(run, end_, survey_.reading(survey_.usual_size.begin()->first)) {}

  std::optional<WholeUpdate> next() {
    std::optional<Window> window = reader_.next();
    while (window && !window->ranks[0].applied) window = reader_.next();
    if (!window || !window->complete()) return std::nullopt;
    const RankWindow& first = window->ranks[0];
    WholeUpdate update{.where = window->at(first),
                       .source = first.step_source(),
                       .gradient = first.gradient->held,
                       .lr = first.end->lr,
                       .before = first.before.weights,
                       .after = first.after().weights};
    update.gradient.norm *= first.end->multiplier;
    for (double& slot : update.gradient.sketch) slot *= first.end->multiplier;
    for (const RankWindow& rank : window->ranks) {
      if (survey_.repeats_data(rank.rank)) continue;
      for (const BatchRecord& batch : rank.batches) {
        update.samples += batch.batch.samples;
        update.rows += batch.batch.rows.value_or(0);
        update.draws_noise |= batch.has_loss() && batch.loss()->noise;
      }
    }
    return update;
  }

  [[nodiscard]] const std::optional<history::Start>& start() const { return reader_.first_rank().start(); }

 private:
  RunEnd end_;
  Survey survey_;
  WindowReader reader_;
};

double length_of(const history::Sketch& a, const history::Sketch& less) {
  double squares = 0;
  for (std::size_t i = 0; i < a.size(); ++i) squares += std::pow(a[i] - less[i], 2);
  return std::sqrt(squares);
}

double share_apart(const Summary& a, const Summary& b) {
  const double gap = length_of(a.sketch, b.sketch);
  return gap == 0 ? 0 : gap / std::max(a.norm, b.norm);
}

class AgainstRanks : public Check {
 public:
  using Check::Check;

 private:
  void on_end() override {
    const std::optional<std::int64_t>& against = run_.scenario.program.against_ranks;
    if (!against || !run_.scenario.faults.empty() || run_.scenario.program.shorten || !run_.is_main) return;
    if (run_.findings.has_error("ranks-agree") || run_.findings.has_error("no-deadlock")) return;
    theirs_ = counted(*against, "rank");
    ours_ = counted(run_.history.ranks(), "rank");
    const history::History* same = run_.history.run(history::Role::same_ranks);
    const history::History* other = run_.history.run(history::Role::other_ranks);
    if (same == nullptr || other == nullptr) return give_up("the history holds no such run");
    if (other->ranks() != *against)
      return give_up(fmt::format("the script ran on {} all the same", counted(other->ranks(), "rank")));
    const RunEnd other_end = find_run_end(*other, other->ranks());
    if (other_end.outcome != Outcome::completed) return give_up("that run did not complete: " + other_end.reason);
    WholeUpdates ours(*same, find_run_end(*same, same->ranks()));
    WholeUpdates theirs(*other, other_end);
    std::int64_t agreed = 0;
    for (std::optional<WholeUpdate> a, b; (a = ours.next()) && (b = theirs.next()); ++agreed) {
      if (const std::string why = why_not_comparable(*a, *b, agreed == 0); !why.empty()) {
        if (agreed == 0) return give_up(why);
        break;
      }
      if (!agree(*a, *b, ours.start()->mixes_samples, agreed == 0)) return;
      if (nearly_equal(a->lr, b->lr, tolerance::kSameRate)) continue;
      run_.findings.add_not_tested(fmt::format(
          "the steps against those of {}: the learning rate is {:g} there, and not {:g}", theirs_, b->lr, a->lr));
      return set_evidence(agreed + 1);
    }
    agreed == 0 ? give_up("one of the two runs applied no update") : set_evidence(agreed);
  }

  void give_up(const std::string& why) {
    inconclusive(fmt::format("the updates cannot be compared with those of {}: {}", theirs_, why));
  }

  [[nodiscard]] std::string why_not_comparable(const WholeUpdate& a, const WholeUpdate& b, bool is_first) const {
    if (is_first && share_apart(a.before, b.before) > tolerance::kWeights)
      return "they start from other weights. Seed the whole model alike before it is sharded";
    if (a.samples != b.samples) {
      return fmt::format("an update has {} on {}, and {} on {}. Divide one global batch by the number of ranks",
                         counted(a.samples, "sample"), ours_, b.samples, theirs_);
    }
    if (a.rows != b.rows) return "an update holds other samples. Draw one global batch, and give each rank its share";
    // Beyond this the model's own sensitivity would hide any mistake.
    if (tolerance::drift(share_apart(a.before, b.before)) > tolerance::kKink) return "rounding has taken them apart";
    return a.gradient.finite() && b.gradient.finite() ? "" : "a gradient is not finite";
  }

  bool agree(const WholeUpdate& a, const WholeUpdate& b, bool mixes_samples, bool is_first) {
    const double rounding = tolerance::gradient(run_.clean.precision);
    const double gap = share_apart(a.gradient, b.gradient);
    const double allowed = is_first ? rounding : std::max(rounding, tolerance::drift(share_apart(a.before, b.before)));
    if (gap <= allowed) return !nearly_equal(a.lr, b.lr, tolerance::kSameRate) || steps_agree(a, b, is_first);
    if (a.draws_noise || mixes_samples) {
      give_up(a.draws_noise ? "the forward pass draws random numbers, other than for dropout, and they differ"
                            : "they differ, as they must where BatchNorm sees other batches");
    } else if (!is_first && gap <= tolerance::kKink) {
      run_.findings.add_not_tested(
          fmt::format("the updates against those of {} from window {} on: they differ by no more than a ReLU that "
                      "switches could make them",
                      theirs_, *a.where.window));
    } else {
      const auto factor = Estimate(b.gradient, allowed).factor_to(a.gradient);
      found(kDependsOnRanks, a.where, a.source,
            fmt::format("on the same samples, window {}'s gradient on {} is {} that on {}", *a.where.window, ours_,
                        factor && *factor != 1 ? fmt::format("{:.3g} times", *factor)
                                               : fmt::format("{:.2g}% away from", 100 * gap),
                        theirs_));
    }
    return false;
  }

  /// The optimizer's state is the same only in the first.
  bool steps_agree(const WholeUpdate& a, const WholeUpdate& b, bool is_first) {
    const double step =
        std::max(length_of(a.after.sketch, a.before.sketch), length_of(b.after.sketch, b.before.sketch));
    const double rounding =
        tolerance::kRoundoffs * tolerance::roundoff(run_.profile.start->precision.value_or(Precision::fp32));
    const double allowed = tolerance::step(share_apart(a.gradient, b.gradient));
    const double gap = length_of(a.after.sketch, b.after.sketch);
    if (!is_first || gap <= std::max(allowed, tolerance::kNoisiestStep) * step + rounding * a.after.norm) return true;
    found(kDependsOnRanks, a.where, a.source,
          fmt::format("from the same gradient, window {}'s step on {} is {:.2g}% away from that on {}", *a.where.window,
                      ours_, 100 * gap / step, theirs_));
    return false;
  }

  std::string ours_;
  std::string theirs_;
};

}  // namespace

std::unique_ptr<Check> check_against_ranks(const Run& run, std::string_view property) {
  return make_check<AgainstRanks>(run, property);
}

}  // namespace misstep::checker

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>

#include "harness/checker/property.h"
#include "harness/support/text.h"

namespace misstep::checker {
namespace {

using history::Parameters;

constexpr Cause kReplacedLayers{
    .name = "replaced", .fix = "make the optimizer after the last change to the model's layers", .since = 3};
constexpr Cause kInNoOptimizer{
    .name = "in-no-optimizer",
    .fix =
        "give them to the optimizer, which takes an `nn.ModuleList` in the place of a plain list; if they are frozen "
        "on purpose, call `requires_grad_(False)` on them",
    .gravity = Gravity::choice,
    .since = 3};
constexpr Cause kNeverStepped{
    .name = "never-stepped", .fix = "call `step()` on every optimizer", .gravity = Gravity::choice, .since = 3};
constexpr Cause kListedTwice{.name = "listed-twice",
                             .fix = "give the optimizer each tensor once, also where two modules share it",
                             .gravity = Gravity::choice,
                             .since = 3};
constexpr Cause kStateReset{.name = "state-reset",
                            .fix = "make the optimizer once, and change its rate through `param_groups` or a scheduler",
                            .gravity = Gravity::choice,
                            .since = 3};
constexpr Cause kDetached{.name = "detached",
                          .fix =
                              "look for `.detach()`, `.data`, `.item()` or a new tensor between them and the loss; "
                              "if they are frozen on purpose, call `requires_grad_(False)` on them",
                          .gravity = Gravity::choice,
                          .since = 3};
constexpr Cause kUnderflow{.name = "underflow",
                           .fix = "scale the loss with a GradScaler, or use bf16",
                           .gravity = Gravity::choice,
                           .since = 3};
constexpr Cause kNoSlope{.name = "no-slope",
                         .fix = "pass the gradient straight through, as in `x + (x.round() - x).detach()`",
                         .gravity = Gravity::choice,
                         .since = 3};
constexpr Cause kStuckAtZero{.name = "stuck-at-zero",
                             .fix = "of two layers in a row, start at most one at zero",
                             .gravity = Gravity::choice,
                             .since = 3};
constexpr Cause kRoundedAway{.name = "rounded-away",
                             .fix = "keep the weights in fp32, and compute under autocast",
                             .gravity = Gravity::choice,
                             .since = 3};

constexpr std::size_t kMostGroups = 4096;
constexpr std::size_t kNamesShown = 3;
/// A clean run has so many updates, however costly they are.
constexpr std::int64_t kUpdatesToMove = 3;
/// One new optimizer may begin a new stage.
constexpr std::int64_t kResetsThatRecur = 2;

/// The parameters for which something holds.
struct Chosen {
  std::int64_t count = 0;
  std::vector<std::string> names;
  const Parameters* first = nullptr;

  [[nodiscard]] std::string text() const {
    return fmt::format("{} ({}{})", counted(count, "parameter"), fmt::join(names, ", "),
                       count > std::ssize(names) ? " and more" : "");
  }
};

class ParametersLearn : public Check {
 public:
  using Check::Check;

 private:
  void on_end() override {
    read_groups();
    const bool is_clean = run_.scenario.faults.empty();
    if (groups_.empty() || run_.survey.harmed_after || !(is_clean || run_.known.exhaustive)) return;
    check_optimizers();
    check_movement();
    check_gradients();
    set_evidence(take([](const Parameters& each) { return each.moved && each.nonzero; }).count);
    const Chosen rest =
        take([](const Parameters& each) { return each.in_model && each.optimizers > 0 && !each.moved; });
    if (rest.count > 0 && is_clean)
      run_.findings.add_not_tested(fmt::format("the learning of {}: no update moved them in this run", rest.text()));
  }

  /// In a sharded run each rank tells of those that begin in its shard.
  void read_groups() {
    const history::History unbroken = run_.unbroken();
    for (int rank = 0; rank < (run_.survey.sharded ? unbroken.ranks() : 1); ++rank) {
      for (Parameters& group : history::first_of<Parameters>(unbroken.stream(rank), kMostGroups)) {
        const bool is_copy = rank > 0 && std::ranges::count(groups_, group.names, &Parameters::names) > 0;
        if (!is_copy) groups_.push_back(std::move(group));
      }
    }
  }

  /// No parameter is told of twice.
  Chosen take(const auto& holds) {
    Chosen chosen;
    taken_.resize(groups_.size());
    for (std::size_t i = 0; i < groups_.size(); ++i) {
      if (taken_[i] || !holds(groups_[i])) continue;
      taken_[i] = true;
      chosen.count += groups_[i].count;
      if (chosen.first == nullptr) chosen.first = &groups_[i];
      for (const std::string& name : groups_[i].names) {
        if (chosen.names.size() < kNamesShown) chosen.names.push_back(name);
      }
    }
    return chosen;
  }

  void tell(const Cause& cause, const Chosen& chosen, std::string_view what, const std::string& source = "") {
    if (chosen.count == 0) return;
    found(cause, {.rank = 0}, source.empty() ? chosen.first->source.value_or(run_.clean.loss_source) : source,
          fmt::format("{} {}", chosen.text(), what));
  }

  static bool waits_to_move(const Parameters& each) {
    return !each.moved && each.nonzero && each.gradients >= kUpdatesToMove;
  }

  void check_optimizers() {
    const Chosen orphans = take([](const Parameters& each) {
      return !each.in_model && each.optimizers > 0 && each.gradients == 0 && !each.moved;
    });
    // A model in eval mode that no optimizer holds is a teacher, or a part of the loss.
    const Chosen unowned = take([&](const Parameters& each) {
      return waits_to_move(each) && each.optimizers == 0 && (each.training || orphans.count > 0);
    });
    if (orphans.count > 0) {
      tell(kReplacedLayers, unowned,
           fmt::format("had gradients and never moved: the optimizer holds {} that the model no longer has",
                       counted(orphans.count, "tensor")));
    } else {
      tell(kInNoOptimizer, unowned, "had gradients and never moved: no optimizer holds them");
    }
    tell(kListedTwice, take([](const Parameters& each) { return each.listed > 1; }),
         "took two steps in each update: one optimizer lists them twice");
    tell(kStateReset, take([](const Parameters& each) { return each.resets >= kResetsThatRecur; }),
         "lost the optimizer's state, such as the momentum, again and again");
  }

  void check_movement() {
    // In a run that was cut, an optimizer's turn may be yet to come, and a warm-up may be far from its peak.
    const bool cut = run_.end.cut;
    tell(kNeverStepped, take([&](const Parameters& each) {
           return !cut && waits_to_move(each) && each.optimizers > 0 && each.calls == 0;
         }),
         "had gradients and never moved: their optimizer was never called");
    const RateCurve& rates = run_.profile.rates;
    if (cut && rates.moves() && rates.rise() + 1 == std::ssize(rates.steps())) return;
    tell(kRoundedAway, take([](const Parameters& each) {
           return waits_to_move(each) && each.steps >= history::kMostCounted && each.precision != Precision::fp32;
         }),
         "never moved: each step was too small for weights in half precision");
  }

  /// A gradient of zero alone is no mistake: an expert may have no tokens, and a term of the loss no weight yet.
  void check_gradients() {
    const auto only_zeros = [](const Parameters& each) {
      return !each.nonzero && each.gradients >= history::kMostCounted && each.optimizers > 0;
    };
    const std::string& loss = run_.clean.loss_source;
    const Chosen behind = take([&](const Parameters& each) { return only_zeros(each) && each.behind; });
    if (behind.count > 0) {
      tell(kNoSlope, behind,
           fmt::format("had only gradients of zero: the loss reaches them through `{}` alone", *behind.first->behind),
           loss);
    }
    if (run_.clean.precision == Precision::fp16 && !run_.clean.has_scaler)
      tell(kUnderflow, take(only_zeros), "had only gradients of zero, in fp16 with no GradScaler", loss);
    const auto is_stuck = [&](const Parameters& each) { return only_zeros(each) && each.zeros; };
    std::int64_t stuck = 0;
    for (const Parameters& each : groups_) stuck += is_stuck(each) ? each.count : 0;
    if (stuck > 1)
      tell(kStuckAtZero, take(is_stuck), "began as zeros, had only gradients of zero, and so stay there", loss);
    if (!loss_uses_spoilt_parameters()) return;
    const Chosen starved = take([](const Parameters& each) {
      return each.in_model && each.optimizers > 0 && each.gradients == 0 && !each.moved;
    });
    tell(kDetached, starved, "never got a gradient, though the loss depends on some or all of them", loss);
  }

  [[nodiscard]] bool loss_uses_spoilt_parameters() const {
    const history::History* spoilt = run_.history.run(history::Role::spoilt);
    if (spoilt == nullptr || spoilt->ranks() == 0 || run_.clean.bad_losses > 0) return false;
    return std::ranges::any_of(history::first_of<history::Loss>(spoilt->stream(0), kMostGroups),
                               [](const history::Loss& loss) { return !std::isfinite(loss.value); });
  }

  std::vector<Parameters> groups_;
  std::vector<bool> taken_;
};

}  // namespace

Property parameters_learn() {
  return {
      "parameters-learn",
      "safety",
      "A trainable parameter that the loss uses gets a gradient, belongs to an optimizer, and moves. The "
      "optimizer's state lasts.",
      "Each parameter is followed until it has had a gradient and has moved. Those that get none are filled with NaN "
      "in one more run, which shows whether the loss uses them. Exercised by an update, which in a program must be in "
      "a run without faults.",
      "make the optimizer once, from the finished model, and freeze with `requires_grad_(False)`",
      {make_check<ParametersLearn>},
      "an update in a run without faults",
      "parameter",
      /*of_whole_run=*/true};
}

}  // namespace misstep::checker

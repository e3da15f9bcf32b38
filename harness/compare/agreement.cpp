#include "harness/compare/agreement.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <numeric>
#include <set>
#include <tuple>
#include <utility>

#include "harness/checker/ledger/sketch.h"
#include "harness/checker/tolerance.h"
#include "harness/compare/causes.h"
#include "harness/support/text.h"

namespace misstep::compare {
namespace {

using history::Summary;

/// `floor` keeps the rounding of a vanishing quantity from looking large.
double apart(const Summary& a, const Summary& b, double floor = 0) {
  const double gap = distance(a.sketch, b.sketch);
  return gap == 0 ? 0 : gap / std::max({a.norm, b.norm, floor});
}

/// The c for which `b` is c times `a`, if that is nearly all that sets them apart.
std::optional<double> sole_factor(const Summary& a, const Summary& b) {
  const double factor = std::inner_product(a.sketch.begin(), a.sketch.end(), b.sketch.begin(), 0.0) /
                        std::inner_product(a.sketch.begin(), a.sketch.end(), a.sketch.begin(), 0.0);
  const bool fits = distance(times(a, factor).sketch, b.sketch) < distance(a.sketch, b.sketch) / tolerance::kShrunkGap;
  return fits ? std::optional(factor) : std::nullopt;
}

Precision precision_of(const Subject& subject) {
  return subject.result.precision.value_or(subject.scenario.trainer.precision);
}

bool declare_other_optimizers(const Scenario& a, const Scenario& b) {
  const OptimizerPolicy& x = a.trainer.optimizer;
  const OptimizerPolicy& y = b.trainer.optimizer;
  const bool adamw = x.name == OptimizerPolicy::Name::adamw;
  constexpr double kPyTorchAdamwDecay = 0.01;
  const double usual_decay = adamw ? kPyTorchAdamwDecay : 0;
  return x.name != y.name || x.weight_decay.value_or(usual_decay) != y.weight_decay.value_or(usual_decay) ||
         (adamw && (x.betas != y.betas || x.eps != y.eps));
}

struct Parting {
  Likeness verdict = Likeness::different;
  Cause cause;
};

Parting differ(std::string name, std::string text) { return {Likeness::different, {std::move(name), std::move(text)}}; }
Parting doubt(std::string name, std::string text) {
  return {Likeness::inconclusive, {std::move(name), std::move(text)}};
}

class Judge {
 public:
  Judge(const Subject& first, const Subject& second)
      : first_(first),
        second_(second),
        precision_(std::max(precision_of(first), precision_of(second),
                            [](Precision a, Precision b) { return tolerance::roundoff(a) < tolerance::roundoff(b); })),
        base_(tolerance::gradient(precision_)) {}

  Pair judge(UpdateReader& left, UpdateReader& right) && {
    for (;; ++pair_.updates_agreed) {
      const std::optional<Update> a = left.next();
      const std::optional<Update> b = right.next();
      parameters_ = left.parameters();
      if (parameters_ != right.parameters() && std::min(parameters_, right.parameters()) > 0) {
        return end(differ("model", fmt::format("{} has {}, and {} has {}", first_.label,
                                               counted(parameters_, "parameter"), second_.label, right.parameters())));
      }
      if (bool(first_.scenario.program) != bool(second_.scenario.program))
        return end(doubt("subjects", "a script's weights are measured in another way than the built-in trainer's"));
      if (a && b) {
        window_ = std::min(opening_window(*a, *b), opening_window(*b, *a));
        const auto parting = judge_updates({first_, *a}, {second_, *b});
        if (!parting) continue;
        if (std::ssize(pair_.gaps) <= pair_.updates_agreed) note_gap(*a, *b);
        follow(left, right);
        return end(parting);
      } else if (a || b) {
        const auto& left_over = (a ? right : left).left_over();
        window_ = left_over ? left_over->index : (a ? a : b)->row.index;
        return end(one_has_ended(a ? second_ : first_, left_over, a ? first_ : second_));
      } else {
        return end(both_have_ended());
      }
    }
  }

 private:
  /// A jump of the gradients that may yet turn out to be a kink.
  struct Jump {
    Parting parting;
    std::int64_t window = 0;
    std::int64_t update = 0;
    double settled = 0;  ///< The gap at which the gradients have come together again.
  };

  static std::int64_t opening_window(const Update& update, const Update& other) {
    return update.skipped && !other.skipped ? update.skipped->index : update.row.index;
  }

  void note_gap(const Update& a, const Update& b) {
    const bool finite = a.gradient.finite() && b.gradient.finite();
    const std::int64_t window = std::min(a.row.index, b.row.index);
    pair_.gaps.push_back(
        {window, finite ? apart(a.gradient, b.gradient, first_norm_ / tolerance::kVanishedGradient) : std::nan("")});
  }

  /// The verdict is settled, but a plot should show whether the runs come together again.
  void follow(UpdateReader& left, UpdateReader& right) {
    for (std::optional<Update> a, b; (a = left.next()) && (b = right.next());) note_gap(*a, *b);
  }

  Pair end(std::optional<Parting> parting) {
    if (jump_) {
      parting = jump_->parting;
      window_ = jump_->window;
      pair_.updates_agreed = jump_->update;
    }
    if (parting) {
      pair_.verdict = parting->verdict;
      pair_.window = window_;
      pair_.cause = parting->cause.name;
      pair_.reason = parting->cause.text;
      return std::move(pair_);
    }
    pair_.verdict = Likeness::equivalent;
    const std::string updates = counted(pair_.updates_agreed, "update");
    pair_.reason = identical_ ? fmt::format("the weights are the same, bit for bit, through {}", updates)
                              : fmt::format(
                                    "the rounding of {} explains all that differs in {}: the gradients are at "
                                    "most {} apart, and the final weights {}",
                                    name_of(precision_), updates, share(widest_), share(weights_apart_));
    if (first_.result.cut || second_.result.cut)
      pair_.reason += "; misstep ended the comparison there, before the scripts' own end";
    return std::move(pair_);
  }

  std::optional<Parting> one_has_ended(const Subject& ended, const std::optional<WindowRow>& left_over,
                                       const Subject& other) const {
    if (ended.scenario.program && !ended.result.restarts.empty())
      return doubt("restart", fmt::format("{} was restarted, and only its first life is on record", ended.label));
    if (ended.result.cut) return evidence_ends();
    const std::string text =
        fmt::format("{} after {}, and {} went on to apply {}", describe_end(ended),
                    counted(pair_.updates_agreed, "update"), other.label, other.result.windows.applied());
    if (ended.result.outcome == Outcome::timeout) return doubt("timeout", text);
    return differ("updates", left_over ? describe_skip(ended, *left_over) + "; " + text : text);
  }

  std::optional<Parting> both_have_ended() {
    window_ = std::min(first_.result.windows.size(), second_.result.windows.size());
    const std::string ends = fmt::format("after {}, {} and {}", counted(pair_.updates_agreed, "update"),
                                         describe_end(first_), describe_end(second_));
    if (first_.result.outcome == Outcome::timeout || second_.result.outcome == Outcome::timeout)
      return doubt("timeout", ends);
    const bool cut = first_.result.cut || second_.result.cut;
    if (!cut && first_.result.outcome != second_.result.outcome) return differ("outcome", ends);
    return evidence_ends();
  }

  [[nodiscard]] std::optional<Parting> evidence_ends() const {
    return pair_.updates_agreed > 0 ? std::nullopt
                                    : std::optional(doubt("no_updates", "there is no update to compare"));
  }

  std::optional<Parting> judge_updates(const Side& a, const Side& b) {
    const Update& x = a.update;
    const Update& y = b.update;
    if (pair_.updates_agreed == 0) {
      if (apart(x.before.weights, y.before.weights) > tolerance::kWeights)
        return differ("start", "they start from different weights, as with another seed or none");
      first_norm_ = std::max(x.gradient.norm, y.gradient.norm);
    }
    std::vector<Cause> causes = measured_causes(a, b, base_);
    if (!x.finite() && !y.finite()) return doubt("nonfinite", "both turn non-finite, and nothing more can be compared");
    if (!x.finite() || !y.finite()) {
      return differ("nonfinite",
                    fmt::format("the update of {} makes its state non-finite{}", (x.finite() ? b : a).label(),
                                causes.empty() ? "" : "; " + causes.front().text));
    }
    // A loop may repair a non-finite gradient after it was measured. Then the steps are all the evidence there is.
    if (x.gradient.finite() && y.gradient.finite()) {
      if (auto parting = judge_gradients(a, b, causes)) return parting;
    }
    if (auto parting = judge_steps(a, b)) {
      if (!causes.empty() && !(x.gradient.finite() && y.gradient.finite())) parting->cause = causes.front();
      return parting;
    }
    identical_ = identical_ && x.after.weights.digest == y.after.weights.digest;
    weights_apart_ = apart(x.after.weights, y.after.weights);
    return std::nullopt;
  }

  std::optional<Parting> judge_gradients(const Side& a, const Side& b, std::vector<Cause> causes) {
    const Update& x = a.update;
    const Update& y = b.update;
    // Twice the gradient at half the rate is the same update under SGD.
    const bool other_rates = !checker::nearly_equal(x.lr, y.lr, tolerance::kSameRate);
    const double floor = first_norm_ / tolerance::kVanishedGradient;
    const Summary rescaled = times(y.gradient, y.lr / x.lr);
    const bool makes_up = other_rates && apart(x.gradient, rescaled, floor) < apart(x.gradient, y.gradient, floor);
    rates_ratio_ = makes_up ? y.lr / x.lr : 1;
    const Summary& right = makes_up ? rescaled : y.gradient;
    const double gap = apart(x.gradient, right, floor);

    // Another precision rounds the forward pass as other weights would.
    const bool mixed = precision_of(first_) != precision_of(second_);
    const double weights = weights_apart_ + (mixed ? tolerance::roundoff(precision_) : 0);
    if (gap <= base_ && (first_.scenario.program || second_.scenario.program)) {
      // What a script's batches look like from outside may differ all along, to no effect.
      for (const Cause& cause : causes) harmless_.insert(cause.name);
    }
    std::erase_if(causes, [&](const Cause& cause) { return harmless_.contains(cause.name); });
    const bool same_weights = x.after.weights.digest == y.after.weights.digest;
    if (other_rates && !makes_up && !same_weights && (causes.empty() || gap <= base_)) {
      pair_.gaps.push_back({window_, gap, base_});
      return differ("learning_rate", fmt::format("the learning rate is {:.7g} in {}, and {:.7g} in {}", x.lr, a.label(),
                                                 y.lr, b.label()));
    }

    // Only a difference with no cause of its own may be put down to the weights' having drifted apart.
    const auto factor = parameters_ >= tolerance::kManyParameters ? sole_factor(x.gradient, right) : std::nullopt;
    const double drift = !causes.empty() ? 0 : factor ? tolerance::smooth_drift(weights) : tolerance::drift(weights);
    const double allowed = std::min(base_ + drift, tolerance::kKink);
    pair_.gaps.push_back({window_, gap, allowed});
    widest_ = std::max(widest_, gap);
    if (jump_ && gap <= jump_->settled) jump_.reset();
    if (jump_ && pair_.updates_agreed - jump_->update >= tolerance::kUpdatesAfterKink) return jump_->parting;
    if (gap <= allowed) return std::nullopt;

    const std::string figures = fmt::format("the gradients are {} apart, where the rounding of {} allows {}",
                                            share(gap), name_of(precision_), share(allowed));
    if (!causes.empty()) return differ(causes.front().name, causes.front().text + "; " + figures);
    const bool may_be_drift = weights_apart_ > 0 && gap <= tolerance::kDoubtful * drift;
    Parting parting =
        may_be_drift
            ? doubt("drift", fmt::format("rounding has put the weights {} apart in {}, which may or may not be "
                                         "why the gradients are {} apart; compare a shorter run",
                                         share(weights_apart_), counted(pair_.updates_agreed, "update"), share(gap)))
        : factor ? differ("gradient_factor",
                          fmt::format("the gradient of {} is {:.4g} times that of {}", b.label(), *factor, a.label()))
                 : differ("gradient", figures);
    if (factor || weights == 0 || gap > tolerance::kKink) return parting;
    if (!jump_) jump_ = {parting, window_, pair_.updates_agreed, std::max(allowed, gap / tolerance::kShrunkGap)};
    return std::nullopt;
  }

  /// With the gradients alike, what is left to differ is the optimizer.
  std::optional<Parting> judge_steps(const Side& a, const Side& b) {
    const Update& x = a.update;
    const Update& y = b.update;
    const auto by_optimizer = [](const std::string& text) {
      return differ("optimizer", "the optimizers do different things with the same gradient: " + text);
    };
    const Summary left = change(x.before.weights, x.after.weights);
    const Summary right = change(y.before.weights, y.after.weights);
    // As for gradients, only a difference with no cause of its own is put down to Adam's magnifying the rounding.
    const bool has_cause = declare_other_optimizers(first_.scenario, second_.scenario);
    const bool follows_noise = (x.after.optimizer.norm > 0 || y.after.optimizer.norm > 0) && widest_ > 0 && !has_cause;
    const double allowed =
        has_cause ? tolerance::linear(widest_)
                  : std::max(tolerance::step(widest_), follows_noise ? tolerance::step_of_noise(widest_step_) : 0);
    // Steps shrink as a run settles, and the rounding of the weights does not.
    const double rounding = tolerance::kWeights * std::max(x.after.weights.norm, y.after.weights.norm);
    if (distance(left.sketch, right.sketch) > allowed * std::max(left.norm, right.norm) + rounding) {
      if (x.faults != y.faults) return differ("faults", measured_causes(a, b, base_).front().text);
      return by_optimizer(fmt::format("their steps are {} apart", share(apart(left, right))));
    }

    if (follows_noise && left.norm > tolerance::kMeasurableStep * rounding)
      widest_step_ = std::max(widest_step_.value_or(0), apart(left, right));

    // The next two see what the noise in Adam's steps would hide. The first moment is linear in the gradients.
    if (x.before.first_moment && y.before.first_moment) {
      const Summary other = times(*y.before.first_moment, rates_ratio_);
      largest_moment_ = std::max({largest_moment_, x.before.first_moment->norm, other.norm});
      const double gap = apart(*x.before.first_moment, other, largest_moment_);
      if (gap > tolerance::linear(widest_)) return by_optimizer(fmt::format("their momenta are {} apart", share(gap)));
    }
    // Rounding moves the weights in any direction, and weight decay moves them along themselves.
    const double sizes = std::abs(x.after.weights.norm - y.after.weights.norm);
    if (parameters_ >= tolerance::kManyParameters &&
        tolerance::differ_in_length(sizes, distance(x.after.weights.sketch, y.after.weights.sketch), rounding)) {
      return by_optimizer(fmt::format("the weights of {} shrink more, as under more weight decay",
                                      (x.after.weights.norm < y.after.weights.norm ? a : b).label()));
    }
    return std::nullopt;
  }

  const Subject& first_;
  const Subject& second_;
  Precision precision_;  ///< The coarser of the two.
  double base_;
  Pair pair_;
  std::int64_t window_ = 0;
  std::int64_t parameters_ = 0;
  bool identical_ = true;
  double first_norm_ = 0;
  double largest_moment_ = 0;
  double rates_ratio_ = 1;
  double widest_ = 0;  ///< The largest gap between gradients so far.
  std::optional<double> widest_step_;
  double weights_apart_ = 0;
  std::set<std::string> harmless_;
  std::optional<Jump> jump_;
};

/// The pair of optimizers that does worst, and of those the one that parts first.
Pair judge_optimizers(const Subject& first, const Subject& second) {
  const auto left = read_updates(first);
  const auto right = read_updates(second);
  if (left.empty() || right.empty()) return {.cause = "no_updates", .reason = "there is no update to compare"};
  if (left.size() != right.size()) {
    return {Likeness::different, 0, 0, "model",
            fmt::format("{} has {}, and {} has {}", first.label, counted(std::ssize(left), "optimizer"), second.label,
                        right.size())};
  }
  std::vector<Pair> pairs;
  for (std::size_t i = 0; i < left.size(); ++i) {
    Pair& pair = pairs.emplace_back(Judge(first, second).judge(*left[i], *right[i]));
    if (left.size() > 1 && !pair.cause.empty()) pair.reason += fmt::format(" (optimizer {} of {})", i + 1, left.size());
  }
  return *std::ranges::min_element(pairs, {}, [](const Pair& pair) {
    return std::tuple(pair.verdict != Likeness::different, pair.verdict == Likeness::equivalent, pair.window);
  });
}

}  // namespace

Pair judge_pair(const Subject& first, const Subject& second) {
  for (const Subject* subject : {&first, &second}) {
    if (!subject->result.outcome || !std::filesystem::exists(subject->history))
      return {.cause = "not_run", .reason = subject->label + " did not run"};
  }
  try {
    return judge_optimizers(first, second);
  } catch (const InputError& error) {
    return {.cause = "not_run", .reason = fmt::format("a history cannot be read: {}", error.what())};
  }
}

}  // namespace misstep::compare

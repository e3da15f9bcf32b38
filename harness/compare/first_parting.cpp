#include "harness/compare/first_parting.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <map>
#include <utility>

#include "harness/compare/alignment.h"
#include "harness/compare/updates.h"

namespace misstep::compare {
namespace {

constexpr double kUnmatched = std::numeric_limits<double>::infinity();
/// A sum that cancels is as noisy as its terms, so a result is never taken for smaller than this share of an input.
constexpr double kShareOfInput = 0.1;
/// An average over many elements is about so many times less noisy than one of them.
constexpr double kSharpnessOfMeans = 8;

/// How far apart `a` is from `factor` times `b`, for each element.
double gap_between(const Values& a, const Values& b, double factor, bool by_position) {
  if (by_position) return distance(a.sketch, times({.sketch = b.sketch}, factor).sketch) / std::sqrt(a.elements);
  const auto of_means = [&](double Values::* total) {
    return std::abs(a.*total / a.elements - factor * (b.*total) / b.elements);
  };
  return std::max({of_means(&Values::sum), of_means(&Values::magnitudes),
                   std::abs(a.root_mean_square() - factor * b.root_mean_square())});
}

/// 0 if one cannot stand in the other's place.
int likeness_of(const Operation& a, const Operation& b) {
  // A parameter's row is named after whatever last wrote to it.
  if (a.stage > Stage::backward) return a.module == b.module ? 1 : 0;
  if (a.name != b.name || (a.values.size() == 1) != (b.values.size() == 1)) return 0;
  return 1 + (a.source == b.source ? 1 : 0) + (a.values.elements == b.values.elements ? 1 : 0);
}

/// One run's operations, each set against the other run's.
class View {
 public:
  View(const Operations& own, const Operations& other, Noise noise)
      : own_(own.all),
        other_(other.all),
        has_same_batches_(own.data == other.data),
        noise_(noise),
        facts_(own_.size()) {
    for (const Operation& each : own_) {
      if (each.name == "parameter" || each.stage == Stage::gradient) parameter_sizes_.insert(each.values.size());
    }
    find_counterparts();
    compare_sizes();
    find_backward_factor();
    for (std::size_t i = 0; i < own_.size(); ++i) measure(i);
    for (std::size_t i = own_.size(); i-- > 0;) pass_back(i);
  }

  [[nodiscard]] bool has_same_batches() const { return has_same_batches_; }
  [[nodiscard]] std::optional<std::size_t> counterpart(std::size_t i) const { return facts_[i].counterpart; }
  [[nodiscard]] double gap(std::size_t i) const { return *facts_[i].to_counterpart; }

  [[nodiscard]] std::optional<std::size_t> first_that_differs() const {
    const bool has_backward = std::ranges::count(own_, Stage::backward, &Operation::stage) > 0;
    for (std::size_t i = 0; i < own_.size() && own_[i].stage <= Stage::backward; ++i) {
      // Their names say too little to be sure of their counterparts, so only a difference that they cause counts.
      if (own_[i].name == "parameter" || own_[i].name == "input") continue;
      const Facts& facts = facts_[i];
      if (!facts.to_counterpart || !is_suspect(i)) continue;
      if (has_backward || std::isnan(*facts.to_counterpart)) return i;
    }
    return std::nullopt;
  }

  /// The earliest that leads to it through operations that the other run has nothing like.
  [[nodiscard]] std::size_t origin_of(std::size_t last) const {
    // What has made a NaN of finite values is the answer, whatever else differs.
    const bool follows_nan = std::isnan(facts_[last].to_counterpart.value_or(0));
    std::set<std::size_t> seen{last};
    for (std::vector waiting{last}; !waiting.empty();) {
      const std::size_t next = waiting.back();
      waiting.pop_back();
      for (const std::size_t input : own_[next].inputs) {
        if (!is_suspect(input) || (follows_nan && own_[input].values.nonfinite == 0)) continue;
        if (seen.insert(input).second) waiting.push_back(input);
      }
    }
    return *seen.begin();
  }

  /// The parameter that adds most to a stage's gap, and that gap as a share of all the parameters' values.
  [[nodiscard]] std::optional<std::pair<std::size_t, double>> widest_in(Stage stage) const {
    std::optional<std::size_t> widest;
    double most = 0;
    double gaps = 0;
    double squares = 0;
    for (std::size_t i = 0; i < own_.size(); ++i) {
      if (own_[i].stage != stage || !facts_[i].counterpart) continue;
      const Values& a = own_[i].values;
      const Values& b = other_[*facts_[i].counterpart].values;
      if ((a.nonfinite > 0) != (b.nonfinite > 0)) return std::pair(i, std::nan(""));
      // Unless the runs shard it differently, the means over their ranks have the same elements.
      const double gap = a.size() == b.size() && (a.calls == b.calls || std::min(a.calls, b.calls) == 1 || !a.varies)
                             ? gap_between(a, b, a.calls / b.calls, true) / std::sqrt(a.calls)
                             : gap_between(a, b, 1, false);
      const double own = gap * gap * a.size();
      if (own > most) most = own, widest = i;
      gaps += own;
      squares += std::pow(std::max(a.root_mean_square(), b.root_mean_square()), 2) * a.size();
    }
    return widest ? std::optional(std::pair(*widest, std::sqrt(gaps / squares))) : std::nullopt;
  }

 private:
  struct Facts {
    std::optional<std::size_t> counterpart;  ///< It has the same name and place in the other run.
    std::optional<double> to_counterpart;    ///< Unset if their values cannot be compared.
    double to_nearest = kUnmatched;          ///< Of all in its module, which may be written in another way there.
    bool is_absorbed = false;                ///< Something that it went into is the same in both runs.
    bool is_passed_on = false;
  };
  using Scope = std::pair<Stage, std::string>;

  /// Modules that only one run has, such as a root with another class, count as one.
  [[nodiscard]] Scope scope_of(const Operation& operation) const {
    const bool is_shared = operation.module && shared_modules_.contains(*operation.module);
    return {operation.stage, is_shared ? *operation.module : ""};
  }

  void find_counterparts() {
    std::set<std::optional<std::string>> own_modules;
    for (const Operation& each : own_) own_modules.insert(each.module);
    for (const Operation& each : other_) {
      if (each.module && own_modules.contains(each.module)) shared_modules_.insert(*each.module);
    }
    std::map<Scope, std::vector<std::size_t>> own_scopes;
    for (std::size_t i = 0; i < own_.size(); ++i) own_scopes[scope_of(own_[i])].push_back(i);
    for (std::size_t j = 0; j < other_.size(); ++j) scopes_[scope_of(other_[j])].push_back(j);
    for (const auto& [scope, own] : own_scopes) {
      const std::vector<std::size_t>& other = scopes_[scope];
      const auto likeness = [&](std::size_t i, std::size_t j) { return likeness_of(own_[own[i]], other_[other[j]]); };
      for (const auto& [i, j] : align(own.size(), other.size(), likeness)) facts_[own[i]].counterpart = other[j];
    }
  }

  void compare_sizes() {
    int balance = 0;
    for (std::size_t i = 0; i < own_.size(); ++i) {
      const Values& values = own_[i].values;
      if (own_[i].stage != Stage::forward || !facts_[i].counterpart || !values.varies || values.size() <= 1) continue;
      balance += values.size() == other_[*facts_[i].counterpart].values.size() ? 1 : -1;
    }
    has_same_size_ = balance > 0;
  }

  /// Other batches have another share in the update, and so do all their gradients.
  void find_backward_factor() {
    for (std::size_t i = 0; i < own_.size() && !has_same_batches_; ++i) {
      if (!own_[i].values.is_gradient || !facts_[i].counterpart) continue;
      const Operation& other = other_[*facts_[i].counterpart];
      if (!are_comparable(own_[i], other) || own_[i].values.squares * other.values.squares == 0) continue;
      backward_factor_ = own_[i].values.root_mean_square() / other.values.root_mean_square();
      return;
    }
  }

  /// With other batches, only what is computed for each sample is, or what depends on none.
  [[nodiscard]] bool are_comparable(const Operation& own, const Operation& other) const {
    const Values& a = own.values;
    const Values& b = other.values;
    if (a.is_partial || b.is_partial || a.elements * b.elements == 0) return false;
    if (has_same_batches_) return true;
    if (a.is_gradient && parameter_sizes_.contains(a.size()) && a.size() == b.size()) return false;
    if (a.size() <= 1 && a.size() == b.size()) return false;
    const bool is_constant = !a.varies && !b.varies;
    // A constant that grows with the batch, such as `arange`'s, is another one.
    if (a.size() != b.size()) return !(is_constant && a.calls > 1 && b.calls > 1 && !a.is_gradient);
    return is_constant || has_same_size_;
  }

  [[nodiscard]] std::optional<double> gap_to(std::size_t i, const Operation& other) const {
    const Values& a = own_[i].values;
    const Values& b = other.values;
    if ((a.nonfinite > 0) != (b.nonfinite > 0)) return std::nan("");
    if (!are_comparable(own_[i], other)) return std::nullopt;
    const double factor = a.is_gradient ? backward_factor_ : 1;
    const bool by_position = has_same_batches_ && a.elements == b.elements;
    const double gap = gap_between(a, b, factor, by_position);
    const double size = std::max({a.root_mean_square(), factor * b.root_mean_square(), least_size_of(i)});
    return gap == 0 ? 0 : gap / size;
  }

  [[nodiscard]] double least_size_of(std::size_t i) const {
    double least = kUnmatched;
    for (const std::size_t input : own_[i].inputs) {
      const Values& values = own_[input].values;
      if (values.is_gradient == own_[i].values.is_gradient && !values.is_exact && values.squares > 0)
        least = std::min(least, values.root_mean_square());
    }
    return least == kUnmatched ? 0 : kShareOfInput * least;
  }

  void measure(std::size_t i) {
    Facts& facts = facts_[i];
    if (own_[i].stage > Stage::backward) return;
    if (facts.counterpart) facts.to_counterpart = gap_to(i, other_[*facts.counterpart]);
    facts.to_nearest = std::fmin(facts.to_counterpart.value_or(kUnmatched), kUnmatched);
    // A look at every other operation is worth it only for those that seem to differ.
    if (facts.to_nearest <= noise_.usual || own_[i].values.nonfinite > 0) return;
    for (const std::size_t j : scopes_[scope_of(own_[i])]) {
      if (has_same_batches_ && own_[i].values.elements != other_[j].values.elements) continue;
      facts.to_nearest = std::fmin(facts.to_nearest, gap_to(i, other_[j]).value_or(kUnmatched));
    }
  }

  [[nodiscard]] bool is_suspect(std::size_t i) const {
    const double most = has_same_batches_ ? noise_.most : std::max(noise_.usual, noise_.most / kSharpnessOfMeans);
    return facts_[i].to_nearest > most && (facts_[i].is_passed_on || !facts_[i].is_absorbed);
  }

  /// Tells an operation's inputs what has become of them. A constant, a count or a single number hides too much.
  void pass_back(std::size_t i) {
    const Values& values = own_[i].values;
    const Facts& facts = facts_[i];
    const bool is_constant = std::abs(values.sum) >= values.root_mean_square() * values.elements * (1 - noise_.most);
    const bool is_telling = !values.is_exact && !is_constant && values.size() > 1 && values.nonfinite == 0;
    const double usual = has_same_batches_ ? noise_.usual : noise_.usual / kSharpnessOfMeans;
    const bool absorbs = (is_telling && facts.to_nearest <= usual) || (facts.is_absorbed && !facts.is_passed_on);
    for (const std::size_t input : own_[i].inputs) {
      if (own_[input].stage != own_[i].stage) continue;
      facts_[input].is_absorbed |= absorbs;
      facts_[input].is_passed_on |= !absorbs && facts.to_nearest > usual;
    }
  }

  const std::vector<Operation>& own_;
  const std::vector<Operation>& other_;
  bool has_same_batches_;
  bool has_same_size_ = false;  ///< Of the batches, or of the parts that a pipeline cuts them into.
  Noise noise_;
  std::vector<Facts> facts_;
  std::set<double> parameter_sizes_;
  std::set<std::string> shared_modules_;
  std::map<Scope, std::vector<std::size_t>> scopes_;  ///< The other run's operations.
  double backward_factor_ = 1;
};

}  // namespace

std::optional<FirstParting> find_first_parting(const Operations& first, const Operations& second, Noise noise,
                                               bool steps_differ) {
  const View of_second(second, first, noise);
  FirstParting parting{.has_same_batches = of_second.has_same_batches()};
  if (const auto shown = of_second.first_that_differs()) {
    const View of_first(first, second, noise);
    const std::array last{*of_second.counterpart(*shown), *shown};
    const std::array origin{of_first.origin_of(last[0]), of_second.origin_of(last[1])};
    // A run in which the search does not go back lacks what the other has found, unless that has a counterpart.
    const auto in = [&](const Operations& run, std::size_t side, const View& view_of_other) -> const Operation* {
      if (origin[side] != last[side] || origin[1 - side] == last[1 - side]) return &run.all[origin[side]];
      const auto counterpart = view_of_other.counterpart(origin[1 - side]);
      return counterpart ? &run.all[*counterpart] : nullptr;
    };
    parting.operations = {in(first, 0, of_second), in(second, 1, of_first)};
    parting.shown_at = &second.all[*shown];
    parting.distance = of_second.gap(*shown);
    return parting;
  }
  // A script that reduces by hand may make up for what its backward pass has left.
  const auto as_stepped = of_second.widest_in(Stage::clipped);
  const bool is_made_up = as_stepped && as_stepped->second <= noise.most;
  for (const Stage stage : {Stage::gradient, Stage::clipped, Stage::step}) {
    if (stage == Stage::gradient && is_made_up) continue;
    const auto widest = of_second.widest_in(stage);
    if (!widest || (stage == Stage::step ? !steps_differ : widest->second <= noise.most)) continue;
    parting.shown_at = &second.all[widest->first];
    parting.operations = {&first.all[*of_second.counterpart(widest->first)], parting.shown_at};
    parting.distance = widest->second;
    return parting;
  }
  return std::nullopt;
}

}  // namespace misstep::compare

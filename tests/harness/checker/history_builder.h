#pragma once

// Histories written by hand: a loop whose every gradient is a sketch of 32 numbers, under plain SGD.

#include <cmath>
#include <functional>
#include <numeric>
#include <string>
#include <vector>

#include "harness/checker/checker.h"
#include "harness/history/codec.h"
#include "tests/harness/scenario_text.h"
#include "trainer/random.h"

namespace misstep::testing {

/// Two windows of two batches.
inline constexpr std::string_view kHandScenario = R"({
  "workload": {"samples": 16, "batch_size": 4},
  "trainer": {"accumulation": 2, "clip_norm": null, "optimizer": {"name": "sgd", "lr": 0.5}}})";

struct HandBatch {
  double loss = 1;
  double seed = 0.5;
  bool backward = true;
  bool bad_gradient = false;
  std::uint64_t gradient = 0;  ///< Equal numbers give equal gradients. 0 gives one of its own.
  std::int64_t held_tensors = 0;
};

struct HandWindow {
  bool steps = true;
  bool clears = true;
  double true_multiplier = 1;  ///< The recorded one is always 1.
};

inline history::Sketch random_sketch(std::uint64_t seed) {
  Random random(seed, Stream::data);
  history::Sketch vector;
  for (double& slot : vector) slot = random.normal();
  return vector;
}

inline history::Summary summary_of(const history::Sketch& vector) {
  const double norm = std::sqrt(std::inner_product(vector.begin(), vector.end(), vector.begin(), 0.0));
  const std::string digest = std::to_string(hash_bytes({reinterpret_cast<const char*>(vector.data()), sizeof vector}));
  return std::isnan(norm) ? history::Summary{{}, norm, 32, digest} : history::Summary{vector, norm, 0, digest};
}

class HistoryBuilder {
 public:
  explicit HistoryBuilder(std::string_view changes = "{}", int rank = 0)
      : scenario_(scenario_of(kHandScenario, changes)), rank_(rank), weights_(random_sketch(0)) {
    add(history::Start{"cpu", 32, false, state()});
  }

  HistoryBuilder& add(const history::Event& event) {
    text_ += history::encode(rank_, event);
    return *this;
  }

  HistoryBuilder& batch(const HandBatch& plan = {}) {
    const std::uint64_t identity = 1000 + 2 * batch_ + rank_;
    add(history::Batch{batch_++, 4, 4, std::to_string(identity), 1});
    add(history::Forward{.samples = 4, .units = 4, .held_tensors = plan.held_tensors});
    add(history::Loss{plan.loss});
    if (!plan.backward) return *this;
    history::Sketch gradient = random_sketch(plan.gradient != 0 ? plan.gradient : identity);
    for (double& slot : gradient) slot *= plan.bad_gradient ? std::nan("") : plan.seed;
    add(history::Backward{true, plan.seed, summary_of(held_), summary_of(gradient)});
    std::ranges::transform(held_, gradient, held_.begin(), std::plus());
    return *this;
  }

  /// Changes the accumulated gradient behind the probe's back.
  HistoryBuilder& edit_gradient(const std::function<void(history::Sketch&)>& edit) {
    edit(held_);
    return *this;
  }

  HistoryBuilder& close(const HandWindow& plan = {}) {
    add(history::Gradient{.held = summary_of(held_)});
    for (std::size_t i = 0; plan.steps && i < held_.size(); ++i) weights_[i] -= 0.5 * plan.true_multiplier * held_[i];
    if (plan.clears) held_ = {};
    return add(history::WindowEnd{.multiplier = 1, .lr = 0.5, .state = state()});
  }

  HistoryBuilder& clean_window() { return batch().batch().close(); }
  HistoryBuilder& fault(FaultKind kind) { return add(history::FaultFired{0, kind, batch_}); }
  HistoryBuilder& end(history::Ending ending = history::Ending::completed) { return add(history::End{ending}); }

  [[nodiscard]] const std::string& events() const { return text_; }
  [[nodiscard]] Result check(const std::string& other_ranks = "") const {
    const std::string header = history::encode(history::Header{"none", to_json(scenario_)});
    return checker::check(scenario_, history::History::from_text(header + text_ + other_ranks));
  }

 private:
  [[nodiscard]] history::State state() const { return {.weights = summary_of(weights_)}; }

  Scenario scenario_;
  int rank_;
  std::string text_;
  std::int64_t batch_ = 0;
  history::Sketch weights_;
  history::Sketch held_{};
};

}  // namespace misstep::testing

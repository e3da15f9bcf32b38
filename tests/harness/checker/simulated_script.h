#pragma once

// The history that the probe would record of a script, whose every gradient is a sketch of 32 numbers.

#include <fmt/format.h>

#include <cmath>
#include <string>

#include "harness/checker/checker.h"
#include "tests/harness/checker/history_builder.h"

namespace misstep::testing {

enum class Slip {
  none,
  weight,          ///< One batch's loss is multiplied by `factor`.
  window_weight,   ///< Every loss of one window is.
  extra_clear,     ///< The gradient is cleared before a batch inside a window.
  missing_clear,   ///< It is not cleared after a step.
  missing_step,    ///< It is cleared without a step.
  late_step,       ///< A window runs on into the next.
  double_step,     ///< The optimizer is called twice.
  scale_within,    ///< The scale changes by `factor` before a batch inside a window.
  scale_falls,     ///< It falls after a clean window.
  not_unscaled,    ///< One update reads the scaled gradient.
  schedule_ahead,  ///< The scheduler is stepped once more.
  schedule_behind,
};

/// A sound loop that steps its tail, divides by each window's own batches, and has a cosine schedule.
struct SimulatedScript {
  std::int64_t accumulation = 2;
  std::int64_t per_epoch = 8;
  std::int64_t epochs = 2;
  bool scaler = false;
  Slip slip = Slip::none;
  std::int64_t at_window = 0;  ///< Of the first epoch.
  std::int64_t at_place = 0;   ///< In that window.
  double factor = 1;

  [[nodiscard]] std::string declaration() const {
    return fmt::format(R"({{"accumulation": {}, "normalise": "batches", "tail": "step", "clip_norm": null,
                           "schedule": {{"name": "cosine"}}, "scaler": {}}})",
                       accumulation, scaler ? R"({"initial": 1024})" : "null");
  }

  [[nodiscard]] history::History history() const {
    std::string text = history::encode(history::Header{"none", "{}"});
    const auto add = [&](const history::Event& event) { text += history::encode(0, event); };
    history::Sketch weights = random_sketch(0);
    history::Sketch held{};
    double scale = scaler ? 1024 : 1;
    double steps = 0;
    const auto rate = [&] { return 0.05 * (1 + std::cos(steps / static_cast<double>(per_epoch * epochs))); };
    const auto state = [&] { return history::State{.weights = summary_of(weights), .scale = scale}; };
    add(history::Start{.device = "cpu", .parameters = 32, .state = state(), .lane = 0, .optimizer = "SGD"});
    for (std::int64_t batch = 0; batch < per_epoch * epochs; ++batch) {
      const std::int64_t in_epoch = batch % per_epoch;
      const std::int64_t place = in_epoch % accumulation;
      const std::int64_t size = std::min(accumulation, per_epoch - (in_epoch - place));
      const auto slips = [&](Slip kind) {
        return slip == kind && batch < per_epoch && batch / accumulation == at_window;
      };
      const auto slips_here = [&](Slip kind) { return slips(kind) && place == at_place; };
      if (slips_here(Slip::extra_clear)) held = {};
      if (slips_here(Slip::scale_within)) scale *= factor;

      add(history::Batch{batch, 4, 4, std::to_string(batch), scale, batch / per_epoch, rate()});
      add(history::Forward{.samples = 4, .units = 4});
      add(history::Loss{1, scaler ? Precision::fp16 : Precision::fp32});
      const double seed =
          scale / static_cast<double>(size) * (slips_here(Slip::weight) || slips(Slip::window_weight) ? factor : 1);
      history::Sketch gradient = random_sketch(batch + 1);
      for (double& slot : gradient) slot *= seed;
      add(history::Backward{
          .seed = seed, .before = summary_of(held), .added = summary_of(gradient), .lane = 0, .site = "loss"});
      std::ranges::transform(held, gradient, held.begin(), std::plus());
      if (place + 1 < size || slips(Slip::late_step)) continue;

      for (double& slot : held) slot /= slips(Slip::not_unscaled) ? 1 : scale;
      for (int calls = slips(Slip::missing_step) ? 0 : slips(Slip::double_step) ? 2 : 1; calls > 0; --calls) {
        add(history::Gradient{.held = summary_of(held), .lane = 0, .source = "train.py:9"});
        for (std::size_t i = 0; i < held.size(); ++i) weights[i] -= rate() * held[i];
        if (slips(Slip::scale_falls)) scale /= 2;
        add(history::WindowEnd{.multiplier = 1, .lr = rate(), .state = state(), .lane = 0});
      }
      if (!slips(Slip::missing_clear)) held = {};
      steps += slips(Slip::schedule_ahead) ? 2 : slips(Slip::schedule_behind) ? 0 : 1;
    }
    add(history::End{});
    return history::History::from_text(std::move(text));
  }

  /// `trainer` is what the scenario declares. The policy is inferred from `clean`, or else from the run itself.
  [[nodiscard]] Result check(const std::string& trainer = "{}", const SimulatedScript* clean = nullptr) const {
    history::History run = history();
    if (clean != nullptr) run.add_run(history::Role::clean, clean->history());
    return checker::check(scenario_of(R"({"command": ["python", "train.py"], "trainer": )" + trainer + "}"), run);
  }
};

}  // namespace misstep::testing

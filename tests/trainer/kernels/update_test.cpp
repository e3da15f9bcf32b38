#include <ATen/ops/_fused_adamw.h>
#include <ATen/ops/_fused_sgd.h>
#include <ATen/ops/full.h>
#include <rapidcheck.h>

#include <algorithm>
#include <cfloat>
#include <cmath>

#include "tests/trainer/kernels/backends.h"
#include "tests/trainer/kernels/samples.h"

namespace misstep::kernels::testing {
namespace {

using UpdatePass = BackendTest;

/// Cut anywhere, sometimes empty, sometimes by the hundred, and not always in order.
std::vector<Group> any_groups(std::size_t count) {
  const Floats cuts = any_noise(*rc::gen::element<std::size_t>(0, 1, 1, 2, 5, 5, 300), static_cast<double>(count));
  std::vector<std::size_t> ends{count};
  for (const float cut : cuts) ends.push_back(static_cast<std::size_t>(std::abs(cut)));
  std::ranges::sort(ends);
  const std::size_t phase = any_between(0, 6);
  std::vector<Group> groups;
  groups.reserve(ends.size());
  for (std::size_t index = 0; index < ends.size(); ++index) {
    groups.push_back({.begin = index == 0 ? 0 : ends[index - 1],
                      .end = ends[index],
                      .lr = 0.05 * static_cast<double>((index + phase) % 3),
                      .weight_decay = 0.1 * static_cast<double>((index + phase) % 2)});
  }
  if (*rc::gen::element(false, true)) std::ranges::reverse(groups);
  return groups;
}

Update any_settings(const std::vector<Group>& groups) {
  Update settings{.optimizer = *rc::gen::element(Optimizer::adamw, Optimizer::sgd),
                  .groups = groups,
                  .step = *rc::gen::element<std::int64_t>(1, 2, 10, 100'000),
                  .beta1 = *rc::gen::element(0.9, 0.5, 0.0),
                  .beta2 = *rc::gen::element(0.999, 0.95),
                  .eps = *rc::gen::element(1e-8, 1e-3),
                  .momentum = *rc::gen::element(0.0, 0.9, 0.5),
                  .dampening = *rc::gen::element(0.0, 0.25),
                  .ema_decay = *rc::gen::element(0.99, 0.0)};
  settings.nesterov = settings.momentum != 0 && settings.dampening == 0 && *rc::gen::element(false, true);
  return settings;
}

State any_state(std::size_t count, const Update& settings) {
  const bool adamw = settings.optimizer == Optimizer::adamw;
  State state{.weights = any_noise(count, 1),
              .gradients = any_noise(count, *rc::gen::element(1.0, 1e-3, 1e-40, 1e20)),
              .first_moment = any_noise(adamw || settings.momentum != 0 ? count : 0, 1),
              .second_moment = any_noise(adamw ? count : 0, 1),
              .ema = any_noise(*rc::gen::element(false, true) ? count : 0, 1)};
  if (settings.step == 1 && adamw) state.first_moment = state.second_moment = Floats(count);
  for (Floats* buffer : {&state.weights, &state.gradients, &state.first_moment, &state.second_moment}) {
    maybe_poison(*buffer);
  }
  // A second moment is never negative, nor tiny beside a first moment of 1.
  const float least_square = settings.step == 1 ? 0 : 0.1F;
  for (float& square : state.second_moment) square = std::abs(square) + least_square;
  return state;
}

Decision any_step() { return {.factor = *rc::gen::element(1.0F, 0.37F, 1 / 65536.0F, 0.0F, kNaN), .apply = 1}; }

State step_in_aten(const State& state, const Update& settings, float factor) {
  const at::Tensor weights = to_tensor(state.weights);
  const at::Tensor gradients = to_tensor(state.gradients).mul(factor);
  const at::Tensor first_moment = to_tensor(state.first_moment);
  const at::Tensor second_moment = to_tensor(state.second_moment);
  const at::Tensor ema = to_tensor(state.ema);
  for (const Group& group : settings.groups) {
    const auto part = [&](const at::Tensor& flat) -> std::vector<at::Tensor> {
      if (flat.numel() == 0) return {};
      return {flat.slice(0, static_cast<std::int64_t>(group.begin), static_cast<std::int64_t>(group.end))};
    };
    if (group.begin == group.end) continue;
    if (settings.optimizer == Optimizer::adamw) {
      at::_fused_adamw_(part(weights), part(gradients), part(first_moment), part(second_moment), {},
                        {at::full({}, settings.step, at::kFloat)}, group.lr, settings.beta1, settings.beta2,
                        group.weight_decay, settings.eps, /*amsgrad=*/false, /*maximize=*/false);
    } else {
      at::_fused_sgd_(part(weights), part(gradients), part(first_moment), group.weight_decay, settings.momentum,
                      group.lr, settings.dampening, settings.nesterov, /*maximize=*/false, settings.step == 1);
    }
  }
  if (ema.numel() > 0) ema.mul_(settings.ema_decay).add_(weights.mul(1 - settings.ema_decay));
  return {to_floats(weights), Floats(state.gradients.size()), to_floats(first_moment), to_floats(second_moment),
          to_floats(ema)};
}

/// `floor` is the size of the terms that may have cancelled to give a small result.
void assert_close(const Floats& actual, const Floats& expected, double floor) {
  RC_ASSERT(actual.size() == expected.size());
  for (std::size_t index = 0; index < actual.size(); ++index) {
    if (is_close(actual[index], expected[index], 1e-6 * (std::abs(expected[index]) + floor))) continue;
    RC_LOG() << "element " << index << " is " << actual[index] << " and not " << expected[index];
    RC_FAIL("differs from ATen");
  }
}

TEST_P(UpdatePass, MatchesATen) {
  EXPECT_TRUE(rc::check([&] {
    const std::size_t count = any_length();
    const std::vector<Group> groups = any_groups(count);
    const Update settings = any_settings(groups);
    const State state = any_state(count, settings);
    const Decision decision = any_step();
    runner().misalign(any_misalignment());

    const State actual = runner().update(state, settings, decision);
    const State expected = step_in_aten(state, settings, decision.factor);
    RC_ASSERT(identical(actual.gradients, expected.gradients));
    assert_close(actual.weights, expected.weights, 1);
    assert_close(actual.first_moment, expected.first_moment, 1);
    assert_close(actual.second_moment, expected.second_moment, FLT_MIN);
    assert_close(actual.ema, expected.ema, 1);
  }));
}

TEST_P(UpdatePass, MatchesTheReferenceBitForBitAtAnyAlignment) {
  EXPECT_TRUE(rc::check([&] {
    const std::size_t count = any_length();
    const std::vector<Group> groups = any_groups(count);
    const Update settings = any_settings(groups);
    State state = any_state(count, settings);
    state.weights = any_finite_values(count);
    state.gradients = any_finite_values(count);
    maybe_poison(state.gradients);
    const Decision decision = any_step();
    runner().misalign(any_misalignment());
    RC_ASSERT(identical(runner().update(state, settings, decision), reference().update(state, settings, decision)));
  }));
}

TEST_P(UpdatePass, OnlyZeroesTheGradientsOfASkippedWindow) {
  EXPECT_TRUE(rc::check([&] {
    const std::size_t count = any_length();
    const std::vector<Group> groups = any_groups(count);
    const Update settings = any_settings(groups);
    const State state = any_state(count, settings);
    State expected = state;
    expected.gradients = Floats(count);
    runner().misalign(any_misalignment());
    RC_ASSERT(identical(runner().update(state, settings, {.factor = 1, .apply = 0}), expected));
    // The other buffers are null here, so reading one would crash.
    const State alone = runner().update({.gradients = state.gradients}, settings, {.factor = 1, .apply = 0});
    RC_ASSERT(identical(alone.gradients, expected.gradients));
  }));
}

TEST_P(UpdatePass, TakesTheSameStepWhenItKeepsTheGradients) {
  EXPECT_TRUE(rc::check([&] {
    const std::size_t count = any_length();
    const std::vector<Group> groups = any_groups(count);
    Update settings = any_settings(groups);
    const State state = any_state(count, settings);
    Decision decision = any_step();
    decision.apply = *rc::gen::element(0, 1, 1);
    State expected = reference().update(state, settings, decision);
    expected.gradients = state.gradients;
    settings.keeps_gradients = true;
    runner().misalign(any_misalignment());
    RC_ASSERT(identical(runner().update(state, settings, decision), expected));
  }));
}

TEST_P(UpdatePass, KeepsPaddingAtZero) {
  const Floats zeros(77);
  const State padding{zeros, zeros, zeros, zeros, zeros};
  const Group group{.begin = 0, .end = zeros.size(), .lr = 0.1, .weight_decay = 0.1};
  for (const Optimizer optimizer : {Optimizer::adamw, Optimizer::sgd}) {
    for (const double eps : {1e-8, 0.0}) {
      for (const float factor : {1.0F, 0.0F, kInf, kNaN}) {
        const Update settings{
            .optimizer = optimizer, .groups = {&group, 1}, .eps = eps, .momentum = 0.9, .ema_decay = 0.9};
        EXPECT_TRUE(identical(runner().update(padding, settings, {.factor = factor, .apply = 1}), padding))
            << "eps " << eps << ", factor " << factor;
      }
    }
  }
}

TEST_P(UpdatePass, ConfinesABadGradientToItsOwnWeight) {
  const Floats ones(53, 1);
  const Group group{.begin = 0, .end = ones.size(), .lr = 0.1};
  for (const float bad : {kNaN, kInf}) {
    for (std::size_t position = 0; position < ones.size(); ++position) {
      State state{ones, ones, ones, ones};
      state.gradients[position] = bad;
      const State after = runner().update(state, {.groups = {&group, 1}}, {.factor = 1, .apply = 1});
      for (std::size_t index = 0; index < ones.size(); ++index) {
        ASSERT_EQ(std::isnan(after.weights[index]), index == position) << bad << " at " << position;
      }
    }
  }
}

MISSTEP_TEST_ON_EVERY_BACKEND(UpdatePass);

}  // namespace
}  // namespace misstep::kernels::testing

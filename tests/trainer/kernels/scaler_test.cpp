#include <ATen/ops/_amp_update_scale.h>
#include <ATen/ops/full.h>
#include <gmock/gmock.h>
#include <rapidcheck.h>

#include <string_view>

#include "tests/trainer/kernels/samples.h"
#include "trainer/kernels/guard.h"

namespace misstep::kernels::testing {
namespace {

using ::testing::ElementsAre;

constexpr float kRaises = -1;
constexpr std::string_view kGoldenWindows = ".......XX.X....XXXXXXX";

constexpr ScalerRules kPyTorch{.enabled = true, .refuse_infinite = true, .growth = 2, .backoff = 0.5, .interval = 3};
constexpr ScalerRules kDeepSpeed{.enabled = true,
                                 .stop_at_min = true,
                                 .growth = 2,
                                 .backoff = 0.5,
                                 .min = 1,
                                 .interval = 3,
                                 .delay = 1,
                                 .hysteresis = 2};
constexpr ScalerRules kMegatron{.enabled = true, .growth = 2, .backoff = 0.5, .min = 1, .interval = 3, .hysteresis = 2};
constexpr ScalerRules kFairseq{
    .enabled = true, .stop_at_min = true, .growth = 2, .backoff = 0.5, .min = 1e-4F, .interval = 3};

/// The scale after each window, where X is an overflow.
Floats trace(const ScalerRules& rules, float initial, std::string_view windows) {
  GuardState state{.scale = initial, .clean_windows = -rules.delay, .credit = rules.hysteresis};
  Floats scales;
  for (const char window : windows) scales.push_back(move_scale(rules, window == 'X', state) ? state.scale : kRaises);
  return scales;
}

std::ptrdiff_t overflows_to_reach(float scale, const ScalerRules& rules, float initial) {
  const Floats scales = trace(rules, initial, std::string(200, 'X'));
  return std::ranges::find(scales, scale) - scales.begin() + 1;
}

// The expected values were recorded from each trainer's own scaler.
TEST(MoveScale, FollowsPyTorchAndFairseq) {
  const Floats expected{16, 16, 32, 32, 32, 64, 64, 32, 16, 16, 8, 8, 8, 16, 16, 8, 4, 2, 1, 0.5, 0.25, 0.125};
  EXPECT_EQ(trace(kPyTorch, 16, kGoldenWindows), expected);
  EXPECT_EQ(trace(kFairseq, 16, kGoldenWindows), expected);
}

TEST(MoveScale, FollowsDeepSpeed) {
  const Floats expected{16, 16, 16, 32, 32, 32, 64, 64, 32, 32, 16, 16, 16, 16, 32, 32, 16, 8, 4, 2, 1, kRaises};
  EXPECT_EQ(trace(kDeepSpeed, 16, kGoldenWindows), expected);
}

TEST(MoveScale, FollowsMegatron) {
  const Floats expected{16, 16, 32, 32, 32, 64, 64, 64, 32, 32, 16, 16, 16, 32, 32, 32, 16, 8, 4, 2, 1, 1};
  EXPECT_EQ(trace(kMegatron, 16, kGoldenWindows), expected);
}

TEST(MoveScale, HitsBottomWhenEachTrainerDoes) {
  EXPECT_EQ(overflows_to_reach(0, kPyTorch, 0x1p16F), 166);
  EXPECT_EQ(overflows_to_reach(kRaises, kDeepSpeed, 0x1p16F), 18);
  EXPECT_EQ(overflows_to_reach(1, kMegatron, 0x1p32F), 33);
  EXPECT_EQ(overflows_to_reach(kRaises, kFairseq, 0x1p7F), 21);
}

TEST(MoveScale, GrowsToInfinityUnlessRefused) {
  EXPECT_THAT(trace(kPyTorch, 0x1p127F, "...X"), ElementsAre(0x1p127F, 0x1p127F, 0x1p127F, 0x1p126F));
  EXPECT_THAT(trace(kMegatron, 0x1p127F, "...XX"), ElementsAre(0x1p127F, 0x1p127F, kInf, kInf, kInf));
}

TEST(MoveScale, MatchesATen) {
  EXPECT_TRUE(rc::check([] {
    ScalerRules rules = kPyTorch;
    rules.growth = *rc::gen::element(2.0F, 1.1F, 1024.0F);
    rules.backoff = *rc::gen::element(0.5F, 0.3F);
    rules.interval = static_cast<std::int32_t>(any_between(1, 5));
    GuardState state{.scale = *rc::gen::element(65536.0F, 1e38F, 1e-43F)};
    at::Tensor scale = at::full({1}, state.scale, at::kFloat);
    at::Tensor tracker = at::full({1}, 0, at::kInt);
    for (const bool overflow : *rc::gen::container<std::vector<bool>>(rc::gen::element(false, false, true))) {
      at::_amp_update_scale_(scale, tracker, at::full({1}, overflow ? 1 : 0, at::kFloat), rules.growth, rules.backoff,
                             rules.interval);
      RC_ASSERT(move_scale(rules, overflow, state));
      RC_ASSERT(state.scale == scale.item<float>());
      RC_ASSERT(state.clean_windows == tracker.item<std::int32_t>());
    }
  }));
}

}  // namespace
}  // namespace misstep::kernels::testing

#include <limits>

#include "tests/trainer/kernels/backends.h"

namespace misstep::kernels::testing {
namespace {

constexpr float kBadLoss = std::numeric_limits<float>::quiet_NaN();
constexpr Tally kTwoBatches{.batches_begun = 2, .batches = 2, .units = 10};
constexpr GradientStats kClean{.sum_squares = 320.0 * 320.0, .nonfinite = 0};
constexpr GradientStats kOverflowed{.sum_squares = std::numeric_limits<double>::infinity(), .nonfinite = 1};

/// Rank 0 of two. The other rank's window is clean unless a test says otherwise.
class Decide : public BackendTest {
 protected:
  Decision close_window(const GradientStats& stats = kClean, const Tally& tally = kTwoBatches) {
    std::vector<Ballot> ballots(2);
    runner().cast_ballot(state, stats, tally, ballots, 0);
    ballots[1] = other;
    ballots[1].scale = state.scale * other_scale_ratio;
    return runner().decide(rules, ballots, stats, state);
  }

  Decision close_window_with_bad_loss() {
    runner().note_loss(state, kBadLoss, 1);
    return close_window();
  }

  GuardRules rules{.ranks = 2,
                   .vote = true,
                   .patience_limit = -1,
                   .watch_limit = -1,
                   .divisor = Divisor::units,
                   .loss_divisor = 1,
                   .scaler = {.enabled = true, .growth = 2, .backoff = 0.5, .interval = 100}};
  GuardState state{.scale = 8};
  Ballot other{.tally = kTwoBatches};
  float other_scale_ratio = 1;
};

TEST_P(Decide, BallotFillsItsOwnRowAndClearsTheRest) {
  runner().note_loss(state, kBadLoss, 1);
  std::vector<Ballot> ballots(3, Ballot{.tally = kTwoBatches, .scale = 5});
  runner().cast_ballot(state, kOverflowed, {.units = 7}, ballots, 1);
  EXPECT_EQ(ballots[1].tally.units, 7);
  EXPECT_EQ(ballots[1].bad_losses, 1);
  EXPECT_EQ(ballots[1].bad_gradients, 1);
  EXPECT_EQ(ballots[1].scale, 8);
  EXPECT_EQ(ballots[0].scale, 0);
  EXPECT_EQ(ballots[2].tally.units, 0);
}

TEST_P(Decide, AveragesTheFiniteLossesOfOneWindow) {
  runner().note_loss(state, 1, 3);
  runner().note_loss(state, kBadLoss, 100);
  runner().note_loss(state, 5, 1);
  EXPECT_EQ(close_window().loss, 2);
  runner().note_loss(state, 7, 1);
  EXPECT_EQ(close_window().loss, 7);
}

TEST_P(Decide, UnscalesAndDivides) {
  rules.loss_divisor = 3;
  for (const auto& [divisor, count] : {std::pair{Divisor::units, 20}, {Divisor::batches, 4}, {Divisor::ranks, 2}}) {
    rules.divisor = divisor;
    const Decision decision = close_window();
    EXPECT_TRUE(decision.apply);
    EXPECT_FLOAT_EQ(decision.factor, 3.0F / 8 / static_cast<float>(count));
  }
}

TEST_P(Decide, ClipsTheUnscaledNorm) {
  rules.clip_norm = 0.5;
  const Decision clipped = close_window();
  EXPECT_DOUBLE_EQ(clipped.norm, 2);
  EXPECT_NEAR(clipped.factor * 320, 0.5, 1e-6);
  rules.clip_norm = 3;
  EXPECT_EQ(close_window().clip, 1);
}

TEST_P(Decide, SkipsAnOverflowAndBacksOff) {
  const Decision decision = close_window(kOverflowed);
  EXPECT_TRUE(decision.overflow);
  EXPECT_FALSE(decision.apply);
  EXPECT_EQ(decision.stop, Stop::none);
  EXPECT_EQ(decision.scale, 8);
  EXPECT_EQ(state.scale, 4);
}

TEST_P(Decide, AppliesOrStopsOnBadGradientsWhenToldTo) {
  rules.apply_bad_gradients = true;
  EXPECT_TRUE(close_window(kOverflowed).apply);
  rules.stop_on_bad_gradients = true;
  EXPECT_EQ(close_window().stop, Stop::none);
  EXPECT_EQ(close_window(kOverflowed).stop, Stop::bad_gradients);
}

TEST_P(Decide, HearsAnotherRanksOverflowOnlyUnderAVote) {
  other.bad_gradients = 1;
  EXPECT_FALSE(close_window().apply);
  EXPECT_EQ(state.scale, 4);
  rules.vote = false;
  const Decision implicit = close_window();
  EXPECT_TRUE(implicit.apply);
  EXPECT_EQ(state.scale, 4);
  EXPECT_DOUBLE_EQ(implicit.multiplier, 1.0 / (20 * 4)) << "the other rank's units still count";
}

TEST_P(Decide, NoticesDriftOnlyUnderAVote) {
  other_scale_ratio = 2;
  const Decision voted = close_window();
  EXPECT_EQ(voted.stop, Stop::drift);
  EXPECT_FALSE(voted.apply);
  rules.vote = false;
  EXPECT_EQ(close_window().stop, Stop::none);
}

TEST_P(Decide, LeavesTheScaleAloneInAWindowThatIsNotJudged) {
  const Decision dropped = close_window(kOverflowed, {.batches_begun = 2, .batches = 1, .units = 5, .dropped = 1});
  EXPECT_FALSE(dropped.apply);
  rules.discard = true;
  EXPECT_FALSE(close_window().apply);
  EXPECT_EQ(state.scale, 8);
  EXPECT_EQ(state.clean_windows, 0);
}

TEST_P(Decide, IsEmptyOnlyWhenNoRankBeganABatch) {
  const Decision helped = close_window(kClean, {});
  EXPECT_FALSE(helped.empty);
  EXPECT_TRUE(helped.apply);
  other = {};
  const Decision idle = close_window(kClean, {});
  EXPECT_TRUE(idle.empty);
  EXPECT_FALSE(idle.apply);
}

TEST_P(Decide, RunsOutOfPatienceJustPastTheLimit) {
  rules.patience_limit = 2;
  EXPECT_EQ(close_window_with_bad_loss().stop, Stop::none);
  EXPECT_EQ(close_window().stop, Stop::none);
  EXPECT_EQ(close_window_with_bad_loss().stop, Stop::none);
  EXPECT_EQ(close_window_with_bad_loss().stop, Stop::patience);
}

TEST_P(Decide, RegainsPatienceOnACleanWindowButNotOnAnOverflow) {
  rules.patience_limit = 2;
  rules.patience_resets_when_clean = true;
  close_window_with_bad_loss();
  close_window(kOverflowed);
  EXPECT_EQ(state.patience, 1);
  close_window();
  EXPECT_EQ(state.patience, 0);
}

TEST_P(Decide, SpendsPatienceOnAnOverflowOnceTheScaleCannotFall) {
  rules.patience_limit = 0;
  rules.scaler.min = 4;
  EXPECT_EQ(close_window(kOverflowed).stop, Stop::none);
  EXPECT_EQ(close_window(kOverflowed).stop, Stop::patience);
}

TEST_P(Decide, StopsWithARankThatIsOutOfPatience) {
  other.tally.out_of_patience = 1;
  const Decision decision = close_window();
  EXPECT_EQ(decision.stop, Stop::patience);
  EXPECT_FALSE(decision.apply);
}

TEST_P(Decide, StopsAtTheMinimumScale) {
  rules.scaler.min = 4;
  rules.scaler.stop_at_min = true;
  EXPECT_EQ(close_window(kOverflowed).stop, Stop::none);
  EXPECT_EQ(close_window(kOverflowed).stop, Stop::scale_at_min);
}

TEST_P(Decide, WatchesForConsecutiveWindowsOutsideTheBand) {
  rules.watch_limit = 1;
  rules.watch_low = 16;
  rules.watch_high = 64;
  EXPECT_EQ(close_window().stop, Stop::none);
  state.scale = 16;
  EXPECT_EQ(close_window().stop, Stop::none);
  state.scale = 128;
  EXPECT_EQ(close_window().stop, Stop::none);
  EXPECT_EQ(close_window().stop, Stop::scale_watch);
}

MISSTEP_TEST_ON_EVERY_BACKEND(Decide);

}  // namespace
}  // namespace misstep::kernels::testing

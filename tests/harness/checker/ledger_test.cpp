#include <gmock/gmock.h>

#include "tests/harness/checker/history_builder.h"
#include "tests/harness/verdicts.h"

namespace misstep::testing {
namespace {

using ::testing::DoubleNear;
using ::testing::ElementsAre;

void halve(history::Sketch& gradient) {
  for (double& slot : gradient) slot /= 2;
}

TEST(Ledger, RecoversWeightsOfALongWindowOfIdenticalBatches) {
  HistoryBuilder builder(R"({"workload": {"samples": 2048}, "trainer": {"accumulation": 512}})");
  for (int i = 0; i < 512; ++i) builder.batch({.seed = 1.0 / 512, .gradient = 7});
  const Result result = builder.close().end().check();
  EXPECT_EQ(result.status, Status::passed) << messages(result);
  const WindowRow window = windows_of(result).at(0);
  ASSERT_EQ(window.batches.size(), 512U);
  for (const BatchResult& batch : window.batches) EXPECT_THAT(*batch.weight, DoubleNear(1.0 / 512, 1e-9));
}

TEST(Ledger, FollowsARescaleBetweenBatches) {
  const Result result = HistoryBuilder().clean_window().batch().edit_gradient(halve).batch().close().end().check();
  EXPECT_THAT(violations(result), ElementsAre("accumulation-exact at batch 2"));
  EXPECT_THAT(*windows_of(result).at(1).batches.at(0).weight, DoubleNear(0.25, 1e-7));
}

TEST(Ledger, AcceptsASumThatIsDividedAtTheEnd) {
  HistoryBuilder builder;
  for (int i = 0; i < 2; ++i) builder.batch({.seed = 1}).batch({.seed = 1}).edit_gradient(halve).close();
  EXPECT_EQ(builder.end().check().status, Status::passed);
}

TEST(Ledger, IsInconclusiveWhereALinkDoesNotFit) {
  const auto dent = [](history::Sketch& gradient) { gradient[3] += 0.01; };
  const Result result = HistoryBuilder().clean_window().batch().edit_gradient(dent).batch().close().end().check();
  EXPECT_EQ(result.status, Status::inconclusive);
  EXPECT_EQ(verdict(result, "accumulation-exact"), Verdict::inconclusive);
  EXPECT_FALSE(windows_of(result).at(1).batches.at(0).weight);
}

TEST(Ledger, FindsAGradientThatWasNeverCleared) {
  const Result result = HistoryBuilder().batch().batch().close({.clears = false}).clean_window().end().check();
  EXPECT_THAT(violations(result), ElementsAre("accumulation-exact at batch 3", "batch-used-once at batch 2"));
}

TEST(Ledger, AllowsClearingAtTheStartOfTheNextWindow) {
  HistoryBuilder builder;
  builder.batch().batch().close({.clears = false}).edit_gradient([](history::Sketch& gradient) { gradient = {}; });
  EXPECT_EQ(builder.clean_window().end().check().status, Status::passed);
}

TEST(Ledger, DoesNotTakeTheLoopsWordForItsMultiplier) {
  const Result result = HistoryBuilder().clean_window().batch().batch().close({.true_multiplier = 1.01}).end().check();
  EXPECT_THAT(violations(result), ElementsAre("accumulation-exact at batch 3"));
}

}  // namespace
}  // namespace misstep::testing

#include "harness/history/matching.h"

#include <gmock/gmock.h>

namespace misstep::history {
namespace {

using ::testing::ElementsAre;
using ::testing::IsEmpty;

Collective among(std::vector<std::int64_t> ranks) { return {.op = "allreduce", .ranks = std::move(ranks)}; }

Collective message(const char* op, std::int64_t peer, std::optional<std::int64_t> awaits = std::nullopt) {
  return {.op = op, .peer = peer, .awaits = awaits};
}

std::vector<int> advance(Matcher& matcher, const std::vector<std::optional<Stance>>& stances) {
  return matcher.advance(stances);
}

TEST(Matcher, LetsASubgroupGoOnWhileOthersWork) {
  Matcher matcher;
  EXPECT_THAT(advance(matcher, {std::nullopt, among({1, 2}), among({1, 2})}), ElementsAre(1, 2));
  EXPECT_THAT(advance(matcher, {among({0, 1}), among({1, 2}), std::nullopt}), IsEmpty());
  EXPECT_EQ(matcher.matched(), 1);
}

TEST(Matcher, EndsAWaitOnlyOnceThePeerHasStartedThatMessage) {
  Matcher matcher;
  EXPECT_THAT(advance(matcher, {message("recv", 1, 1), std::nullopt}), IsEmpty());
  EXPECT_THAT(advance(matcher, {message("recv", 1, 1), message("send", 0)}), ElementsAre(1));
  EXPECT_THAT(advance(matcher, {message("recv", 1, 1), std::nullopt}), ElementsAre(0));
  EXPECT_THAT(advance(matcher, {message("recv", 1, 2), End{}}), IsEmpty());
}

TEST(Matcher, TellsAChainOfWaitsForAnEndedRankFromACycle) {
  EXPECT_TRUE(wait_only_for_ended(std::vector<Stance>{message("recv", 1, 1), among({1, 2}), End{}}));
  EXPECT_FALSE(wait_only_for_ended(std::vector<Stance>{message("recv", 1, 1), message("recv", 0, 1), End{}}));
}

}  // namespace
}  // namespace misstep::history

#include "harness/probe/assertions.h"

#include <gmock/gmock.h>

namespace misstep::probe {
namespace {

TEST(OwnProgram, PassesTheStandardSetWhenItIsSound) { EXPECT_TRUE(program_passes({MISSTEP_OWN_LOOP})); }

TEST(OwnProgram, FailsWithTheFindingWhenItStepsOnANan) {
  const ::testing::AssertionResult result = program_passes({MISSTEP_OWN_LOOP, "--careless"});
  EXPECT_FALSE(result);
  EXPECT_THAT(result.message(), ::testing::HasSubstr("error[state-finite]"));
}

TEST(OwnProgram, AScenarioThatCannotBeReadFailsWithTheCause) {
  EXPECT_THAT(scenario_passes("absent.json").message(), ::testing::HasSubstr("absent.json"));
}

}  // namespace
}  // namespace misstep::probe

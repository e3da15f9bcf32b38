// Whatever is changed in a sound history gives a finding, whether the policy is declared or inferred.

#include <gmock/gmock.h>
#include <rapidcheck/gtest.h>

#include "tests/harness/checker/simulated_script.h"
#include "tests/harness/verdicts.h"

namespace misstep::testing {
namespace {

/// Inclusive, and as wide in the first case as in the last.
std::int64_t any_of_range(std::int64_t low, std::int64_t high) {
  return *rc::gen::resize(rc::kNominalSize, rc::gen::inRange(low, high + 1));
}

SimulatedScript sound_script() {
  SimulatedScript script{
      .accumulation = any_of_range(2, 5), .epochs = any_of_range(2, 3), .scaler = any_of_range(0, 1) == 1};
  script.per_epoch = script.accumulation * any_of_range(4, 6) + any_of_range(0, script.accumulation - 1);
  return script;
}

std::string_view property_of(Slip slip) {
  using enum Slip;
  if (slip == schedule_ahead || slip == schedule_behind) return "schedule-follows-updates";
  if (slip == scale_within || slip == scale_falls) return "scale-follows-policy";
  const bool misuses = slip == extra_clear || slip == missing_clear || slip == missing_step || slip == double_step;
  return misuses ? "batch-used-once" : "accumulation-exact";
}

RC_GTEST_PROP(Perturbation, ASoundHistoryHasNoFindingAndEvidenceOfEveryWindow, ()) {
  const SimulatedScript script = sound_script();
  const std::int64_t windows = script.epochs * ((script.per_epoch + script.accumulation - 1) / script.accumulation);
  for (const Result& result : {script.check(), script.check(script.declaration())}) {
    RC_LOG() << messages(result);
    RC_ASSERT(result.findings.empty());
    RC_ASSERT(result.status == Status::passed);
    RC_ASSERT(std::ranges::find(result.properties, "accumulation-exact", &PropertyResult::name)->evidence == windows);
    RC_ASSERT(result.inferred.at("accumulation") == std::vector{std::to_string(script.accumulation)});
    RC_ASSERT(result.inferred.at("schedule.name") == std::vector<std::string>{"\"cosine\""});
  }
}

RC_GTEST_PROP(Perturbation, EveryOneGivesAFindingUnderItsProperty, ()) {
  SimulatedScript sound = sound_script();
  const auto slip = static_cast<Slip>(any_of_range(1, static_cast<std::int64_t>(Slip::schedule_behind)));
  sound.scaler |= slip == Slip::scale_within || slip == Slip::scale_falls || slip == Slip::not_unscaled;
  SimulatedScript script = sound;
  script.slip = slip;
  script.at_window = any_of_range(1, 2);
  script.at_place = any_of_range(slip == Slip::weight ? 0 : 1, script.accumulation - 1);
  script.factor = *rc::gen::element(0.01, 0.5, 0.97, 1.03, 2.0, 3.0, 1000.0);
  RC_TAG(static_cast<int>(slip));

  std::vector<Result> results{script.check("{}", &sound), script.check(sound.declaration(), &sound)};
  // A run that is its own clean run has no curve to be held to: a slip there is merely an unfamiliar schedule.
  if (property_of(slip) != "schedule-follows-updates") results.push_back(script.check());
  for (const Result& result : results) {
    RC_LOG() << messages(result);
    RC_ASSERT(std::ranges::count(result.findings, property_of(slip), &Finding::property) > 0);
  }
}

TEST(Perturbation, WhatEqualsAnotherPolicyShowsAsThatPolicyAndBreaksTheDeclaredOne) {
  const SimulatedScript declared{.accumulation = 4, .per_epoch = 12};
  const SimulatedScript actual{.accumulation = 3, .per_epoch = 12};
  EXPECT_THAT(actual.check().findings, ::testing::IsEmpty());
  EXPECT_THAT(actual.check().inferred.at("accumulation"), ::testing::ElementsAre("3"));
  EXPECT_EQ(verdict(actual.check(declared.declaration()), "accumulation-exact"), Verdict::violated);
}

TEST(Perturbation, AHistoryKeepsItsRunsThroughAFile) {
  const SimulatedScript sound;
  history::History whole = SimulatedScript{.slip = Slip::schedule_ahead, .at_window = 1}.history();
  whole.add_run(history::Role::clean, sound.history());
  std::string text;
  whole.write([&](std::string_view piece) { text += piece; });
  const history::History read = history::History::from_text(text);
  const Scenario scenario = scenario_of(R"({"command": ["python", "train.py"]})");
  EXPECT_THAT(violations(checker::check(scenario, read)),
              ::testing::ElementsAre("schedule-follows-updates at batch 5"));
  EXPECT_EQ(read.run(history::Role::rerun), nullptr);
}

}  // namespace
}  // namespace misstep::testing

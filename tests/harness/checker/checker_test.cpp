#include <gmock/gmock.h>

#include "tests/harness/checker/history_builder.h"
#include "tests/harness/verdicts.h"

namespace misstep::testing {
namespace {

using history::Ending;
using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::IsEmpty;
using ::testing::ThrowsMessage;

constexpr std::string_view kNanGradAtOne = R"({"faults": [{"kind": "nan_grad", "batch": 1}]})";
constexpr std::string_view kTwoRanks = R"({"workload": {"samples": 32}, "trainer": {"ranks": 2}})";

HistoryBuilder bad_first_window(const HandWindow& close, std::string_view changes = kNanGradAtOne) {
  return HistoryBuilder(changes).batch().fault(FaultKind::nan_grad).batch({.bad_gradient = true}).close(close);
}

history::Collective collective(const char* purpose) { return {"all_reduce", purpose, "float", 8}; }

TEST(Checker, ClaimsNothingWithoutEvidence) {
  const Result result = HistoryBuilder().clean_window().clean_window().end().check();
  EXPECT_EQ(result.status, Status::passed);
  EXPECT_EQ(verdict(result, "accumulation-exact"), Verdict::held);
  for (const char* name : {"scale-follows-policy", "patience-exact", "skip-is-noop", "recovers", "ranks-agree",
                           "ranks-distinct", "no-deadlock", "rerun-identical"}) {
    EXPECT_EQ(verdict(result, name), Verdict::not_exercised) << name;
  }
}

TEST(Checker, PassesASkipAndItsRecovery) {
  const Result result = bad_first_window({.steps = false}).clean_window().end().check();
  EXPECT_EQ(result.status, Status::passed) << messages(result);
  EXPECT_EQ(verdict(result, "skip-is-noop"), Verdict::held);
  EXPECT_EQ(verdict(result, "recovers"), Verdict::held);
  EXPECT_EQ(result.faults.at(0).fired, 1);
}

TEST(Checker, ReportsPoisonedWeightsAndNotTheirEchoes) {
  const HandBatch echo{.loss = std::nan(""), .backward = false};
  const Result result = bad_first_window({}).batch(echo).batch(echo).close({.steps = false}).end().check();
  EXPECT_THAT(violations(result), ElementsAre("skip-is-noop at batch 1", "state-finite at batch 1"));
}

TEST(Checker, FlagsASoundWindowThatIsNeverApplied) {
  const Result result = HistoryBuilder().clean_window().batch().batch().close({.steps = false}).end().check();
  EXPECT_THAT(violations(result), ElementsAre("batch-used-once at batch 3"));
}

TEST(Checker, FlagsARunThatCompletesEarly) {
  EXPECT_THAT(violations(HistoryBuilder().clean_window().end().check()), ElementsAre("batch-used-once at batch 2"));
}

TEST(Checker, FlagsWindowsThatAreNotTheDeclaredOnes) {
  const Result longer = HistoryBuilder().batch().batch().batch().close().batch().close().end().check();
  EXPECT_THAT(violations(longer), ElementsAre("accumulation-exact at batch 2"));
  const Result shorter = HistoryBuilder().batch().close().batch().batch().batch().close().end().check();
  EXPECT_THAT(violations(shorter), ElementsAre("batch-used-once at batch 1"));
}

TEST(Checker, FlagsAStopThatNoRuleAskedFor) {
  EXPECT_THAT(violations(HistoryBuilder().clean_window().end(Ending::stopped).check()),
              ElementsAre("patience-exact at batch 1"));
}

TEST(Checker, JudgesARunThatEndsInsideAWindow) {
  const auto counts_losses = R"({"trainer": {"patience": {"limit": 0, "counts": "loss"}},
                                 "faults": [{"kind": "nan_loss", "batch": 0}]})";
  HistoryBuilder raises(counts_losses);
  raises.fault(FaultKind::nan_loss).batch({.loss = std::nan(""), .backward = false}).end(Ending::stopped);
  EXPECT_EQ(raises.check().status, Status::passed);
  EXPECT_EQ(verdict(raises.check(), "patience-exact"), Verdict::held);

  EXPECT_THAT(violations(HistoryBuilder().batch().end(Ending::stopped).check()),
              ElementsAre("patience-exact at batch 0"));
  EXPECT_THAT(violations(HistoryBuilder().clean_window().batch().batch().end().check()),
              ElementsAre("batch-used-once at batch 3"));
}

TEST(Checker, CountsACrashAfterAFaultAgainstRecovery) {
  EXPECT_THAT(violations(bad_first_window({.steps = false}).batch().end(Ending::crashed).check()),
              ElementsAre("recovers at batch 2"));
}

TEST(Checker, IsInconclusiveIfAPlannedFaultDidNotFire) {
  const Result result = HistoryBuilder(kNanGradAtOne).clean_window().clean_window().end().check();
  EXPECT_EQ(result.status, Status::inconclusive);
  EXPECT_THAT(result.problems, ElementsAre("nan_grad did not fire at rank 0, window 0, batch 1"));
}

TEST(Checker, ExcusesAFaultPlacedAfterTheRunsOwnEnd) {
  const auto plan = R"({"trainer": {"patience": {"limit": 0}}, "faults": [{"kind": "nan_grad", "batch": [1, 3]}]})";
  EXPECT_EQ(bad_first_window({.steps = false}, plan).end(Ending::stopped).check().status, Status::passed);
}

TEST(Checker, IsInconclusiveIfTheDeclaredPrecisionDidNotRun) {
  const Result result =
      HistoryBuilder(R"({"trainer": {"precision": "bf16"}})").clean_window().clean_window().end().check();
  EXPECT_EQ(result.status, Status::inconclusive);
  EXPECT_THAT(result.problems, ElementsAre("the model ran in fp32, not in bf16"));
}

TEST(Checker, FailsWhenAnExpectedBugStopsShowing) {
  const auto expects = R"({"expect": {"violated": ["memory-released"]}})";
  EXPECT_EQ(HistoryBuilder(expects).clean_window().clean_window().end().check().status, Status::failed);
  EXPECT_EQ(HistoryBuilder(expects).clean_window().batch({.held_tensors = 3}).batch().close().end().check().status,
            Status::passed);
}

TEST(Checker, ATimeoutIsInconclusiveUnlessSomethingWasViolatedBeforeIt) {
  EXPECT_EQ(HistoryBuilder().clean_window().end(Ending::timeout).check().status, Status::inconclusive);
  EXPECT_EQ(HistoryBuilder().batch().batch({.held_tensors = 1}).end(Ending::timeout).check().status, Status::failed);
}

TEST(Checker, TheFirstCauseSetsTheOutcome) {
  const auto against = [](const history::Event& event) {
    HistoryBuilder peer(kTwoRanks, 1);
    peer.batch().add(event).end(Ending::crashed);
    // What rank 0 does past a collective that is never matched does not count.
    HistoryBuilder first(kTwoRanks);
    return first.batch()
        .add(collective("gradients"))
        .batch({.held_tensors = 1})
        .end(Ending::crashed)
        .check(peer.events());
  };
  EXPECT_EQ(against(history::End{Ending::completed}).outcome, Outcome::deadlock);
  EXPECT_EQ(against(history::End{Ending::stopped}).outcome, Outcome::deadlock);
  EXPECT_EQ(against(history::End{Ending::out_of_memory}).outcome, Outcome::out_of_memory);
  EXPECT_EQ(against(history::End{Ending::timeout}).outcome, Outcome::timeout);
  EXPECT_EQ(against(history::End{Ending::crashed}).outcome, Outcome::crashed);
  EXPECT_THAT(violations(against(history::End{Ending::crashed})), IsEmpty());

  const Result mismatch = against(collective("metrics"));
  EXPECT_THAT(violations(mismatch), ElementsAre("no-deadlock at batch 0"));
  EXPECT_EQ(mismatch.findings.at(0).message,
            "rank 0 waits in all_reduce (gradients, 8 x float); rank 1 waits in all_reduce (metrics, 8 x float)");
}

TEST(Checker, RefusesAHistoryThatIsCutOffOrOutOfOrder) {
  const auto refused = [](const char* cause) { return ThrowsMessage<InputError>(HasSubstr(cause)); };
  EXPECT_THAT([] { return HistoryBuilder().clean_window().check(); }, refused("rank 0 has no \"end\" event"));
  EXPECT_THAT([] { return HistoryBuilder(kTwoRanks).end().check(); }, refused("it may be cut off"));
  EXPECT_THAT([] { return HistoryBuilder().add(history::Loss{}).end().check(); },
              refused("history:3: no forward pass has begun"));
}

TEST(WindowLog, KeepsEveryRowOfALongRun) {
  constexpr std::int64_t kWindows = 30000;
  WindowLog log;
  for (std::int64_t i = 0; i < kWindows; ++i) log.add({{.index = i, .applied = i % 3 == 0}, {{.batch = 2 * i}}});
  std::int64_t next = 0;
  log.for_each(
      [&](const WindowRow& window) { next += window.index == next && window.batches.at(0).batch == 2 * next; });
  EXPECT_EQ(next, kWindows);
  EXPECT_EQ(log.applied(), kWindows / 3);
}

}  // namespace
}  // namespace misstep::testing

// Every planted defect is caught at the right batch, and the same scenario without it is clean.

#include "harness/scenario/defects.h"

#include <gmock/gmock.h>

#include <map>
#include <set>

#include "harness/checker/property.h"
#include "harness/support/text.h"
#include "tests/harness/engine/shared_runner.h"
#include "tests/harness/scenario_text.h"
#include "tests/harness/verdicts.h"

namespace misstep::testing {
namespace {

struct Planted {
  std::string defect;
  std::string scenario;
  std::vector<std::string> findings;
};

std::ostream& operator<<(std::ostream& stream, const Planted& planted) { return stream << planted.defect; }

/// Each is laid over 24 batches in windows of 4.
const std::vector<Planted>& planted_defects() {
  static const std::vector<Planted> kPlanted{
      {"mean-of-means", R"({"workload": {"model": "lm"}})", {"accumulation-exact at batch 0"}},
      {"missing-division", "{}", {"accumulation-exact at batch 0"}},
      {"tail-window-underweighted", R"({"workload": {"samples": 40}})", {"accumulation-exact at batch 8"}},
      {"clip-before-unscale", R"({"trainer": {"precision": "fp16"}})", {"accumulation-exact at batch 3"}},
      {"zero-grad-inside-window", "{}", {"accumulation-exact at batch 0", "batch-used-once at batch 0"}},
      {"retry-counts-twice",
       R"({"faults": [{"kind": "alloc_failure", "batch": 5, "phase": "backward"}]})",
       {"accumulation-exact at batch 5", "batch-used-once at batch 5"}},
      {"backward-before-test", R"({"faults": [{"kind": "nan_loss", "batch": 5}]})", {"batch-used-once at batch 5"}},
      {"scheduler-each-microbatch",
       R"({"trainer": {"schedule": {"name": "cosine"}}})",
       {"schedule-follows-updates at batch 7"}},
      {"scheduler-advances-on-skip",
       R"({"trainer": {"schedule": {"name": "warmup"}}, "faults": [{"kind": "nan_grad", "batch": 5}]})",
       {"schedule-follows-updates at batch 11"}},
      {"ema-each-microbatch", R"({"trainer": {"ema": 0.99}})", {"schedule-follows-updates at batch 7"}},
      {"scale-never-backs-off",
       R"({"trainer": {"precision": "fp16"}, "faults": [{"kind": "grad_overflow", "batch": 5}]})",
       {"scale-follows-policy at batch 5"}},
      {"scale-grows-to-inf",
       R"({"trainer": {"precision": "fp16", "normalise": "fixed", "scaler": {"initial": 1e38, "interval": 1}},
           "faults": [{"kind": "degenerate_batch", "how": "no_labels"}]})",
       {"scale-follows-policy at batch 7", "state-finite at batch 7"}},
      {"patience-off-by-one",
       R"({"trainer": {"patience": {"limit": 2, "counts": "loss"}}, "faults": [{"kind": "nan_loss", "batch": [4, 5, 6]}]})",
       {"patience-exact at batch 6"}},
      {"patience-never-reset",
       R"({"trainer": {"patience": {"limit": 1}}, "faults": [{"kind": "nan_loss", "batch": [1, 9]}]})",
       {"patience-exact at batch 11"}},
      {"skips-forever-at-min-scale",
       R"({"trainer": {"precision": "fp16", "scaler": {"initial": 2}, "patience": {"limit": 1}},
           "faults": [{"kind": "inf_grad"}]})",
       {"patience-exact at batch 11"}},
      {"skips-forever-silently-bf16",
       R"({"trainer": {"precision": "bf16", "patience": {"limit": 1}}, "faults": [{"kind": "inf_grad"}]})",
       {"patience-exact at batch 7"}},
      {"skip-by-zeroing-gradients", R"({"faults": [{"kind": "nan_grad", "batch": 5}]})", {"skip-is-noop at batch 5"}},
      {"bf16-has-no-guard",
       R"({"trainer": {"precision": "bf16"}, "faults": [{"kind": "inf_grad", "batch": 5}]})",
       {"skip-is-noop at batch 5", "state-finite at batch 5"}},
      {"clip-turns-inf-into-nan",
       R"({"faults": [{"kind": "inf_grad", "batch": 5}]})",
       {"skip-is-noop at batch 5", "state-finite at batch 5"}},
      {"batchnorm-poisoned",
       R"({"workload": {"batch_norm": true}, "faults": [{"kind": "nan_activation", "batch": 5}]})",
       {"state-finite at batch 5"}},
      {"nan-checkpoint-evicts-good",
       R"({"trainer": {"checkpoint": {"every": 3, "keep": 1}}, "faults": [{"kind": "nan_grad", "batch": 5}]})",
       {"skip-is-noop at batch 5", "state-finite at batch 5", "state-finite at batch 11"}},
      {"stale-nan-grads-after-skip", R"({"faults": [{"kind": "nan_grad", "batch": 5}]})", {"recovers at batch 8"}},
      {"graph-kept-by-continue", R"({"faults": [{"kind": "nan_loss", "batch": 5}]})", {"memory-released at batch 6"}},
      {"snn-state-not-reset", R"({"workload": {"model": "snn"}})", {"memory-released at batch 1"}},
      {"loss-scales-diverge",
       R"({"trainer": {"ranks": 2, "precision": "fp16"},
           "faults": [{"kind": "inf_grad", "batch": 9, "rank": 1, "after_reduce": true}]})",
       {"scale-follows-policy at batch 9", "skip-is-noop at batch 9", "ranks-agree at batch 9"}},
      {"ranks-share-data", R"({"trainer": {"ranks": 2}})", {"ranks-distinct at batch 0"}},
      {"ranks-share-noise-seed",
       R"({"workload": {"dropout": 0.1}, "trainer": {"ranks": 2}})",
       {"ranks-distinct at batch 0"}},
      {"one-rank-skips-backward",
       R"({"trainer": {"ranks": 2}, "faults": [{"kind": "nan_loss", "batch": 7, "rank": 1}]})",
       {"no-deadlock at batch 7"}},
      {"one-rank-oom",
       R"({"trainer": {"ranks": 3}, "faults": [{"kind": "alloc_failure", "batch": 3, "rank": 1}]})",
       {"no-deadlock at batch 3"}},
      {"uneven-inputs",
       R"({"trainer": {"ranks": 2}, "faults": [{"kind": "rank_short", "batch": 8, "rank": 1}]})",
       {"no-deadlock at batch 11"}},
      {"mismatched-metric-collectives",
       R"({"trainer": {"ranks": 2}, "faults": [{"kind": "degenerate_batch", "batch": 7, "rank": 0}]})",
       {"no-deadlock at batch 7"}},
      {"unseeded-shuffle", "{}", {"rerun-identical at batch 0"}},
      {"loss-divided-by-zero",
       R"({"faults": [{"kind": "degenerate_batch", "batch": 5, "how": "no_labels"}]})",
       {"nan-only-when-injected at batch 5"}},
      {"scaler-not-restored",
       R"({"trainer": {"precision": "fp16"},
           "faults": [{"kind": "grad_overflow", "batch": 1}, {"kind": "restart", "batch": 9}]})",
       {"resume-identical at batch 8"}},
      {"rng-not-restored",
       R"({"workload": {"dropout": 0.1}, "faults": [{"kind": "restart", "batch": 9}]})",
       {"resume-identical at batch 8"}},
      {"patience-not-restored",
       R"({"trainer": {"patience": {"limit": 2}},
           "faults": [{"kind": "nan_loss", "batch": {"from": 4}}, {"kind": "restart", "batch": 9}]})",
       {"resume-identical at batch 8"}},
      {"libtorch-options-not-restored",
       R"({"trainer": {"schedule": {"name": "cosine"}}, "faults": [{"kind": "restart", "batch": 9}]})",
       {"resume-identical at batch 11"}},
      {"data-position-not-restored",
       R"({"faults": [{"kind": "restart", "batch": 9}]})",
       {"resume-identical at batch 8"}},
      {"checkpoint-overwritten-in-place",
       R"({"faults": [{"kind": "restart", "batch": 9, "during": "save"}]})",
       {"resume-identical at batch 9", "checkpoint-kept at batch 7"}},
      {"saves-inside-window-on-sigterm",
       R"({"faults": [{"kind": "preempt", "batch": 9}]})",
       {"resume-identical at batch 9", "resume-identical at batch 10"}},
      {"optimizer-misses-layer", "{}", {"parameters-learn at batch -1"}},
      {"left-in-eval-mode",
       R"({"workload": {"dropout": 0.1}, "trainer": {"early_stop": {"every": 2}}})",
       {"modes-consistent at batch 8"}},
      {"evaluates-in-training-mode",
       R"({"workload": {"batch_norm": true}, "trainer": {"early_stop": {}}})",
       {"modes-consistent at batch 23"}},
      {"same-order-each-epoch", R"({"workload": {"epochs": 2}})", {"data-covered at batch 24"}},
      {"nan-metric-counts-as-best",
       R"({"trainer": {"checkpoint": {}, "early_stop": {"every": 1}}, "faults": [{"kind": "nan_metric", "batch": 9}]})",
       {"checkpoint-kept at batch 11"}},
      {"removes-before-saving", R"({"trainer": {"checkpoint": {}}})", {"checkpoint-kept at batch 7"}},
      {"nan-metric-resets-patience",
       R"({"trainer": {"early_stop": {"every": 1, "patience": 2}}, "faults": [{"kind": "nan_metric", "batch": {"from": 4}}]})",
       {"patience-exact at batch 11"}},
      {"ranks-stop-apart",
       R"({"trainer": {"ranks": 2, "early_stop": {"every": 1, "patience": 1}},
           "faults": [{"kind": "flat_metric", "batch": {"from": 4}, "rank": 1}]})",
       {"patience-exact at batch 7", "no-deadlock at batch 11"}},
      {"spike-limit-ignored",
       R"({"trainer": {"spike": {"windows": 3}}, "faults": [{"kind": "loss_spike", "batch": 17}]})",
       {"skip-is-noop at batch 17"}},
      {"oom-skips-forever",
       R"({"trainer": {"patience": {"limit": 1}}, "faults": [{"kind": "alloc_failure", "batch": {"from": 4}, "phase": "update"}]})",
       {"patience-exact at batch 11"}},
      {"ema-takes-skipped-update",
       R"({"trainer": {"ema": 0.9}, "faults": [{"kind": "nan_grad", "batch": 9}]})",
       {"schedule-follows-updates at batch 11"}},
      {"schedule-horizon-in-epochs",
       R"({"workload": {"epochs": 3}, "trainer": {"schedule": {"name": "cosine"}}})",
       {"schedule-follows-updates at batch 7"}},
      {"losses-kept-for-log", "{}", {"memory-released at batch 12"}},
  };
  return kPlanted;
}

/// Runs the built-in trainer, and judges its history as that of a program of which nothing is declared.
Result judge_undeclared(const Scenario& scenario) {
  const TemporaryFolder folder;
  const auto history_of = [&](const Scenario& any, const char* name) {
    const engine::Keep keep{folder.path() / name};
    run_scenario(any, keep);
    return history::History::from_file(keep.history());
  };
  Scenario clean = scenario;
  clean.faults.clear();
  history::History history = history_of(scenario, "faulted");
  const history::History clean_history = history_of(clean, "clean");
  history.add_run(history::Role::clean, clean_history);
  history.add_run(history::Role::rerun, *clean_history.run(history::Role::rerun));
  Scenario program{
      .program = {.command = {"trainer"}}, .trainer = {.ranks = scenario.trainer.ranks}, .faults = scenario.faults};
  return checker::check(program, history);
}

class PlantedDefect : public ::testing::TestWithParam<Planted> {};

TEST_P(PlantedDefect, IsCaughtAndItsControlIsClean) {
  Scenario scenario =
      scenario_of(R"({"trainer": {"accumulation": 4, "scaler": {"initial": 1024}}})", GetParam().scenario);
  const std::string_view property =
      std::ranges::find(kDefectCatalogue, GetParam().defect, &DefectInfo::name)->caught_by;

  const Result control = run_scenario(scenario);
  EXPECT_EQ(control.status, Status::passed) << messages(control);
  EXPECT_EQ(verdict(control, property), Verdict::held);

  scenario.defect = GetParam().defect;
  const Result planted = run_scenario(scenario);
  EXPECT_EQ(planted.status, Status::failed);
  EXPECT_EQ(verdict(planted, property), Verdict::violated);
  EXPECT_EQ(violations(planted), GetParam().findings) << messages(planted);
}

INSTANTIATE_TEST_SUITE_P(Catalogue, PlantedDefect, ::testing::ValuesIn(planted_defects()));

/// Defects that equal another valid policy: a key, and a part of a value that is then inferred for it.
const std::map<std::string, std::pair<std::string, std::string>>& defects_that_are_policies() {
  static const std::map<std::string, std::pair<std::string, std::string>> kPolicies{
      {"backward-before-test", {"bad_loss", "backward"}},
      {"patience-off-by-one", {"patience", R"("limit": 3, "counts": "loss")"}},
      {"patience-never-reset", {"patience", R"("reset": "never")"}},
  };
  return kPolicies;
}

std::string_view property_that_catches(const Planted& planted) {
  return std::ranges::find(kDefectCatalogue, planted.defect, &DefectInfo::name)->caught_by;
}

/// A resume of the trainer's depends on no policy, and its history has no rate for each batch, by which alone an
/// undeclared schedule is seen to move too often. An undeclared rule for the metric takes a run in which that gets
/// worse, and a loop need not skip a spike. tests/harness/script/ has all of these in scripts.
std::vector<Planted> defects_of_any_policy() {
  std::vector<Planted> all = planted_defects();
  const std::set<std::string> needs_more{"scheduler-each-microbatch", "nan-metric-counts-as-best",
                                         "nan-metric-resets-patience", "spike-limit-ignored"};
  std::erase_if(all, [&](const Planted& planted) {
    return property_that_catches(planted) == "resume-identical" || needs_more.contains(planted.defect);
  });
  return all;
}

class UndeclaredDefect : public ::testing::TestWithParam<Planted> {};

TEST_P(UndeclaredDefect, GetsTheSamePropertyOrShowsAsItsPolicy) {
  Scenario scenario =
      scenario_of(R"({"trainer": {"accumulation": 4, "scaler": {"initial": 1024}}})", GetParam().scenario);
  // Without a declaration, only a fault that lasts tells a scaler's hysteresis, or a patience, from none.
  for (Fault& fault : scenario.faults) fault.lasting = fault.kind == FaultKind::grad_overflow;
  if (GetParam().defect == "patience-off-by-one") scenario.faults[0].batch = {.from = 4};
  // A loop that notices its ranks' drift and stops has done no wrong, unless it declares a vote.
  if (GetParam().defect == "loss-scales-diverge") scenario.trainer.replica_check.reset();
  const Result control = judge_undeclared(scenario);
  EXPECT_TRUE(control.findings.empty()) << messages(control);

  scenario.defect = GetParam().defect;
  const Result planted = judge_undeclared(scenario);
  const auto as_policy = defects_that_are_policies().find(GetParam().defect);
  if (as_policy == defects_that_are_policies().end()) {
    EXPECT_GT(std::ranges::count(planted.findings, property_that_catches(GetParam()), &Finding::property), 0)
        << messages(planted);
    return;
  }
  const auto& [key, value] = as_policy->second;
  const auto has_value = ::testing::Contains(::testing::Pair(key, ::testing::Contains(::testing::HasSubstr(value))));
  EXPECT_THAT(planted.inferred, has_value);
  EXPECT_THAT(control.inferred, ::testing::Not(has_value));
}

INSTANTIATE_TEST_SUITE_P(Catalogue, UndeclaredDefect, ::testing::ValuesIn(defects_of_any_policy()));

TEST(PlantedDefects, CoverTheCatalogueAndEveryProperty) {
  std::vector<std::string> tested;
  std::set<std::string> catching;
  for (const Planted& planted : planted_defects()) tested.push_back(planted.defect);
  for (const DefectInfo& defect : kDefectCatalogue) catching.emplace(defect.caught_by);
  EXPECT_EQ(tested, names_in(kDefectCatalogue));
  EXPECT_THAT(catching, ::testing::UnorderedElementsAreArray(names_in(checker::properties())));
}

}  // namespace
}  // namespace misstep::testing

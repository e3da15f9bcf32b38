// Random policies, windows and fault plans, on real ranks.

#include <gtest/gtest.h>
#include <rapidcheck/gtest.h>

#include "harness/checker/property.h"
#include "harness/scenario/scenario_json.h"
#include "harness/scenario/validation.h"
#include "tests/harness/engine/shared_runner.h"
#include "tests/harness/scenario_text.h"
#include "tests/harness/verdicts.h"
#include "trainer/presets.h"
#include "trainer/timetable.h"

namespace misstep::testing {
namespace {

/// Inclusive, and as wide in the first case as in the last.
int between(int low, int high) { return *rc::gen::resize(rc::kNominalSize, rc::gen::inRange(low, high + 1)); }

bool one_in(int chances) { return between(1, chances) == chances; }

template <typename Value>
Value one_of(std::initializer_list<Value> values) {
  return values.begin()[between(0, static_cast<int>(values.size()) - 1)];
}

template <NamedEnum Enum>
Enum any() {
  return static_cast<Enum>(between(0, kNames<Enum>.size() - 1));
}

/// What `safe` leaves to the user, and must be safe with.
void choose_free_keys(Policy& policy) {
  if (one_in(2)) {
    policy.optimizer = {.name = OptimizerPolicy::Name::sgd, .lr = 0.05, .momentum = one_of({0.0, 0.9})};
    if (one_in(2)) policy.optimizer.weight_decay = 0.01;
    if (one_in(3)) policy.optimizer.dampening = 0.2;
    policy.optimizer.nesterov = policy.optimizer.momentum > 0 && policy.optimizer.dampening == 0 && one_in(2);
  }
  policy.schedule = {any<SchedulePolicy::Name>(), std::nullopt, any<SchedulePolicy::Every>()};
  if (one_in(2)) policy.schedule.warmup = between(0, 4);
  if (one_in(3)) policy.ema = 0.9;
  if (one_in(8)) policy.checkpoint = {between(2, 4), 1};
  policy.activation_checkpointing = one_in(4);
  if (one_in(3)) policy.spike = {one_of({1.1, 3.0, 10.0}), between(1, 4)};
  if (one_in(3))
    policy.early_stop = {between(0, 3), one_of({0.0, 0.0, 0.01}),
                         one_of<std::optional<std::int64_t>>({std::nullopt, 1, 2})};
  if (one_in(2)) policy.scaler->initial = one_of({1.0, 4.0, 1024.0, 0x1p24});
  if (one_in(2)) policy.scaler->interval = between(1, 3);
}

void choose_other_keys(Policy& policy) {
  const auto sometimes = [](auto& key) {
    if (one_in(2)) key = any<std::remove_reference_t<decltype(key)>>();
  };
  sometimes(policy.normalise);
  sometimes(policy.tail);
  sometimes(policy.bad_loss);
  sometimes(policy.bad_grads);
  sometimes(policy.agreement);
  sometimes(policy.oom);
  sometimes(policy.on_skip.schedule);
  sometimes(policy.on_skip.buffers);
  sometimes(policy.scaler->at_min);
  if (one_in(2)) policy.clip_norm = one_of<std::optional<double>>({std::nullopt, 0.1, 5.0});
  if (one_in(2)) policy.patience = {between(0, 3), any<PatiencePolicy::Counts>(), any<PatiencePolicy::Reset>()};
  if (one_in(3)) policy.replica_check = between(1, 3);
  if (one_in(4)) policy.scale_watch = {2, 2048, between(0, 2)};
  if (one_in(3)) policy.scaler->hysteresis = between(1, 3);
  if (one_in(3)) policy.scaler->delay = between(0, 2);
  if (one_in(6)) policy.scaler->backoff = one_of({1.0, 0.3});
  if (one_in(10)) policy.scaler.reset();
}

Selection some_of(std::int64_t count) {
  const int first = between(0, static_cast<int>(count) - 1);
  if (!one_in(3)) return {{first}};
  return {.from = first,
          .to = one_in(2) ? std::nullopt : std::optional(std::min<std::int64_t>(count - 1, first + between(1, 4)))};
}

Fault random_fault(const Scenario& scenario, FaultKind kind) {
  const Workload& workload = scenario.workload;
  const Policy& policy = scenario.trainer;
  const std::vector<std::string> modules = module_names(workload);
  Fault fault{.kind = kind,
              .batch = some_of(Timetable(policy, workload.samples, workload.batch_size, workload.epochs).batches()),
              .rank = one_in(3) ? Selection{} : some_of(policy.ranks),
              .seconds = 0.002};
  switch (fault.kind) {
    case FaultKind::nan_activation:
      fault.module = modules[between(0, static_cast<int>(modules.size()) - 1)];
      break;
    case FaultKind::grad_overflow:
      if (one_in(3)) fault.factor = one_of({1e3, 1e20, 1e37, 1e60});
      break;
    case FaultKind::loss_spike:
      if (one_in(3)) fault.factor = one_of({0.5, 10.0, 1e30});
      break;
    case FaultKind::preempt:
      if (one_in(2)) fault.grace = between(0, 4);
      fault.during = any<During>();
      break;
    case FaultKind::nan_grad:
    case FaultKind::inf_grad:
      fault.after_reduce = one_in(2);
      break;
    case FaultKind::memory_limit:
      fault.of_peak = between(60, 105) / 100.0;
      break;
    default:
      fault.phase = any<Phase>();
      fault.what = policy.precision == Precision::fp16 && policy.scaler ? any<Drift>() : Drift::weights;
      fault.how = any<Degenerate>();
      fault.during = policy.checkpoint ? During::batch : any<During>();
  }
  return fault;
}

Scenario random_scenario(bool safe) {
  Scenario scenario{.seed = static_cast<std::uint64_t>(between(0, 1000)), .timeout = 60, .rerun = one_in(4)};
  const std::string_view name = presets()[safe ? 0 : between(0, static_cast<int>(presets().size()) - 1)].name;
  Policy& policy = scenario.trainer = preset(name, any<Precision>(), between(1, 5), one_of({1, 1, 2, 2, 3, 4}));
  choose_free_keys(policy);
  if (safe) {
    policy.patience->limit = one_of({10, 2, 0});
  } else {
    choose_other_keys(policy);
  }
  if (one_in(3)) scenario.bucket_bytes = {256};

  Workload& workload = scenario.workload;
  workload = {.model = one_in(2) ? any<ModelKind>() : ModelKind::mlp,
              .batch_size = between(1, 5),
              .epochs = between(1, 3),
              .width = 8,
              .depth = between(1, 2),
              .length = 6,
              .dropout = one_in(4) ? 0.1 : 0};
  workload.samples = between(policy.ranks, static_cast<int>(workload.batch_size) * policy.ranks * 9);
  workload.batch_norm = workload.model == ModelKind::mlp && one_in(3);
  workload.guards = safe || !one_in(6);
  for (int faults = between(0, 4); faults > 0; --faults)
    scenario.faults.push_back(random_fault(scenario, any<FaultKind>()));
  if (one_in(4)) scenario.faults.push_back(random_fault(scenario, one_of({FaultKind::restart, FaultKind::preempt})));
  return scenario;
}

Result run_and_log(const Scenario& scenario) {
  Result result = run_scenario(scenario);
  RC_LOG() << to_json(scenario) << "\n" << messages(result);
  // RapidCheck runs a failing case again for its log, and by then a race may have gone the other way.
  if (verdict(result, "rerun-identical") == Verdict::violated) ADD_FAILURE() << to_json(scenario) << messages(result);
  RC_ASSERT(result.outcome.has_value());
  RC_TAG(std::string(name_of(*result.outcome)));
  RC_ASSERT(*result.outcome != Outcome::timeout);
  for (const PropertyResult& property : result.properties) RC_ASSERT(property.verdict != Verdict::inconclusive);
  for (const FaultResult& fault : result.faults) RC_ASSERT(!fault.missed);
  const bool killed = std::ranges::any_of(
      result.faults, [](const FaultResult& fault) { return fault.kind == FaultKind::rank_kill && fault.fired > 0; });
  RC_ASSERT(*result.outcome != Outcome::crashed || killed);
  return result;
}

TEST(RandomPlans, RanksThatTakeTheirFirstStepApartEachFollowThePolicy) {
  const Result result = run_scenario(scenario_of(R"({
    "trainer": {"ranks": 2, "agreement": "implicit", "optimizer": {"name": "sgd", "momentum": 0.9, "dampening": 0.2}},
    "faults": [{"kind": "inf_grad", "batch": 0, "rank": 1, "after_reduce": true}]})"));
  EXPECT_EQ(violations(result), std::vector<std::string>{"ranks-agree at batch 0"});
}

TEST(RandomPlans, APassThatFailsBeforeItsFirstGradientCountsForNothing) {
  const Result result = run_scenario(scenario_of(R"({
    "workload": {"model": "lm", "samples": 2, "batch_size": 2, "width": 8, "depth": 1, "length": 6},
    "trainer": {"precision": "bf16"}, "faults": [{"kind": "memory_limit", "of_peak": 0.93}]})"));
  EXPECT_EQ(result.status, Status::passed) << messages(result);
}

RC_GTEST_PROP(RandomPlans, SafeViolatesNothing, ()) {
  const Result result = run_and_log(random_scenario(/*safe=*/true));
  RC_ASSERT(result.findings.empty());
  RC_ASSERT(*result.outcome != Outcome::out_of_memory || result.batches_run == 0);
}

RC_GTEST_PROP(RandomPlans, EveryPolicyIsFollowed, ()) {
  const Result result = run_and_log(random_scenario(/*safe=*/false));
  for (const checker::Property& property : checker::properties()) {
    if (property.kind == "policy") RC_ASSERT(verdict(result, property.name) != Verdict::violated);
  }
  // No policy can cause these.
  for (const char* name :
       {"skip-is-noop", "recovers", "memory-released", "ranks-distinct", "rerun-identical", "resume-identical",
        "parameters-learn", "modes-consistent", "data-covered", "checkpoint-kept"}) {
    RC_ASSERT(verdict(result, name) != Verdict::violated);
  }
}

}  // namespace
}  // namespace misstep::testing

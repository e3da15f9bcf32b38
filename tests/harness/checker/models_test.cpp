// The checker's models of the scaler and of windows, against known traces and against the trainer's own code.

#include <gmock/gmock.h>
#include <rapidcheck/gtest.h>

#include "harness/checker/policy/calendar.h"
#include "harness/checker/policy/scaler_model.h"
#include "trainer/presets.h"
#include "trainer/timetable.h"

namespace misstep::testing {
namespace {

/// The scale after each window, from 16 with an interval of 3. It ends early if the scaler stops the run.
std::vector<double> scaler_trace(std::string_view preset_name) {
  ScalerPolicy policy = *preset(preset_name, Precision::fp16).scaler;
  policy.interval = 3;
  checker::ScalerModel model(policy);
  std::vector<double> trace;
  double scale = 16;
  for (const char window : std::string_view(".......XX.X....XXXXXXX")) {
    const auto next = window == 'X' ? model.after_overflow(scale) : model.after_clean(scale);
    if (!next) break;
    trace.push_back(scale = *next);
  }
  return trace;
}

// Recorded from each trainer's own scaler class.
TEST(ScalerModel, GivesTheTracesOfTheRealScalers) {
  const std::vector<double> pytorch{16, 16, 32, 32, 32, 64, 64, 32, 16, 16, 8, 8, 8, 16, 16, 8, 4, 2, 1, .5, .25, .125};
  EXPECT_EQ(scaler_trace("pytorch"), pytorch);
  EXPECT_EQ(scaler_trace("fairseq"), pytorch);
  EXPECT_EQ(scaler_trace("deepspeed"),
            (std::vector<double>{16, 16, 16, 32, 32, 32, 64, 64, 32, 32, 16, 16, 16, 16, 32, 32, 16, 8, 4, 2, 1}));
  EXPECT_EQ(scaler_trace("megatron"),
            (std::vector<double>{16, 16, 32, 32, 32, 64, 64, 64, 32, 32, 16, 16, 16, 32, 32, 32, 16, 8, 4, 2, 1, 1}));
}

RC_GTEST_PROP(Calendar, AgreesWithTheTrainersTimetable, ()) {
  Scenario scenario;
  Policy& policy = scenario.trainer;
  Workload& workload = scenario.workload;
  policy.tail = *rc::gen::element(Tail::step, Tail::drop, Tail::leak, Tail::span);
  policy.accumulation = *rc::gen::inRange(1, 12);
  policy.ranks = *rc::gen::inRange(1, 5);
  workload.samples = *rc::gen::inRange(policy.ranks, 100);
  workload.batch_size = *rc::gen::inRange(1, 6);
  workload.epochs = *rc::gen::inRange(1, 5);

  const checker::Calendar calendar(scenario);
  const Timetable timetable(policy, workload.samples, workload.batch_size, workload.epochs);
  RC_ASSERT(calendar.batches() == timetable.batches());
  std::int64_t updates = 0;
  for (std::int64_t first = 0; first < calendar.batches(); first = timetable.window_from(first).end) {
    RC_ASSERT(calendar.window_from(first).last + 1 == timetable.window_from(first).end);
    RC_ASSERT(calendar.window_from(first).steps != timetable.window_from(first).discard);
    updates += calendar.window_from(first).steps ? 1 : 0;
  }
  RC_ASSERT(calendar.updates() == updates);
  RC_ASSERT(timetable.updates() == updates);
}

}  // namespace
}  // namespace misstep::testing

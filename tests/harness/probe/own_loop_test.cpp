// The probe in a hand-written LibTorch loop, which uses nothing of misstep's trainer.

#include <gmock/gmock.h>
#include <torch/optim/sgd.h>
#include <unistd.h>

#include <exception>
#include <thread>

#include "harness/history/codec.h"
#include "harness/probe/probe.h"
#include "tests/emulation/emulated_gpu.h"
#include "tests/harness/scenario_text.h"
#include "tests/harness/verdicts.h"
#include "tests/trainer/toy_problem.h"
#include "trainer/distributed/backend.h"

namespace misstep::testing {
namespace {

struct TextLink : probe::Link {
  void record(const history::Event& event) override { text += history::encode(0, event); }
  [[noreturn]] void halt() override { std::abort(); }
  std::string text;
};

class OwnLoop : public ::testing::TestWithParam<const char*> {
 protected:
  OwnLoop() { set_extension_kernels(emulation::blocking_kernels); }

  static Result run(bool releases_graph, double divisor, const char* changes = "{}") {
    const Scenario scenario = scenario_of(R"({
      "workload": {"samples": 48, "batch_size": 4},
      "trainer": {"accumulation": 3, "normalise": "fixed", "clip_norm": null, "oom": "drop_window",
                  "optimizer": {"name": "sgd", "lr": 0.1}},
      "faults": [{"kind": "nan_loss", "batch": 4}]})",
                                          changes);
    const at::Device device(GetParam());
    TextLink link;
    probe::Probe probe(scenario.faults, 0, device, link);
    Toy toy;
    toy.move_to(device);
    torch::optim::SGD optimizer(toy.parameters(), 0.1);
    probe.start({toy.parameters()});

    at::Tensor loss;
    bool fits = true;
    for (std::int64_t batch = 0; batch < 12; ++batch) {
      probe.begin_batch(batch, 4, 4, batch);
      probe.begin_forward(0, 4, 4);
      try {
        const at::Tensor output = toy.second(toy.hidden(toy.inputs.narrow(0, 4 * batch, 4)));
        loss = probe.loss(at::mse_loss(output, toy.targets.narrow(0, 4 * batch, 4)));
        if (loss.isfinite().item<bool>()) {
          probe.begin_backward();
          (loss / divisor).backward();
          probe.end_backward();
        }
      } catch (const c10::OutOfMemoryError&) {
        fits = false;
      }
      if (releases_graph) loss.reset();
      if (batch % 3 < 2) continue;
      probe.gradients_final();
      if (std::exchange(fits, true)) optimizer.step();
      optimizer.zero_grad();
      probe.end_window(/*multiplier=*/1, /*clip=*/1, /*lr=*/0.1);
    }
    probe.finish(history::Ending::completed);
    Scenario judged = scenario;
    judged.device = device.is_cpu() ? DeviceKind::cpu : DeviceKind::cuda;
    return checker::check(judged, history::History::from_text(history::encode(history::Header{"", "{}"}) + link.text));
  }
};

TEST_P(OwnLoop, PassesWhenItIsSound) {
  const Result result = run(/*releases_graph=*/true, 3);
  EXPECT_EQ(result.status, Status::passed) << messages(result);
  EXPECT_EQ(verdict(result, "accumulation-exact"), Verdict::held);
  EXPECT_EQ(result.faults.at(0).fired, 1);
}

TEST_P(OwnLoop, IsCaughtKeepingAGraphOrDividingWrongly) {
  EXPECT_THAT(violations(run(/*releases_graph=*/false, 3)), ::testing::ElementsAre("memory-released at batch 5"));
  EXPECT_THAT(violations(run(/*releases_graph=*/true, 4)), ::testing::ElementsAre("accumulation-exact at batch 0"));
}

TEST_P(OwnLoop, IsNotBlamedForWhatAutogradKeepsOfAFailedPass) {
  const char* fault = R"({"faults": [{"kind": "alloc_failure", "phase": "backward", "batch": 4}]})";
  const Result result = run(/*releases_graph=*/true, 3, fault);
  EXPECT_EQ(result.status, Status::passed) << messages(result);
  EXPECT_EQ(verdict(result, "memory-released"), Verdict::held);
  EXPECT_EQ(result.faults.at(0).fired, 1);
  EXPECT_THAT(violations(run(/*releases_graph=*/false, 3, fault)),
              ::testing::ElementsAre("memory-released at batch 5"));
}

INSTANTIATE_TEST_SUITE_P(On, OwnLoop, ::testing::Values("cpu", "standin"),
                         [](const auto& device) { return std::string(device.param); });

/// Lets a refusal in backward go uncaught, and exits with 0 if the probe can record it from the terminate handler.
void fail_uncaught(bool inside_autograd) {
  constexpr unsigned kSecondsUntilHung = 60;
  alarm(kSecondsUntilHung);
  static TextLink link;
  static probe::Probe probe({}, 0, at::kCPU, link);
  std::set_terminate([] {
    probe.finish(history::Ending::out_of_memory);
    probe::cpu_memory_meter().restart_peak();  // It takes the meter's lock.
    _exit(link.text.find(R"("completed":false)") == std::string::npos ? 1 : 0);
  });
  // On a thread of its own, nothing of GoogleTest's catches the exception.
  std::thread([inside_autograd] {
    Toy toy;
    probe.start({toy.parameters()});
    probe.begin_batch(0, 4, 4, 0);
    probe.begin_forward(0, 4, 4);
    const at::Tensor hidden = toy.hidden(toy.inputs);
    const at::Tensor loss = probe.loss(toy.second(hidden).mean());
    probe.begin_backward();
    if (inside_autograd) {
      hidden.register_hook([](const at::Tensor& /*gradient*/) { probe::cpu_memory_meter().fail_next(); });
    } else {
      probe::cpu_memory_meter().fail_next();
    }
    loss.backward();
  }).join();
}

TEST(UncaughtRefusal, IsRecordedFromTheTerminateHandler) {
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  EXPECT_EXIT(fail_uncaught(/*inside_autograd=*/false), ::testing::ExitedWithCode(0), "");
  EXPECT_EXIT(fail_uncaught(/*inside_autograd=*/true), ::testing::ExitedWithCode(0), "");
}

TEST(CpuMemoryMeter, RefusesPastItsLimitAndLeavesTheProbesOwnMemoryOut) {
  probe::MemoryMeter& meter = probe::cpu_memory_meter();
  const std::int64_t refusals = meter.refusals();
  meter.set_limit(1 << 20);
  EXPECT_NO_THROW(at::empty({1 << 19}, at::kByte));
  EXPECT_THROW(at::empty({1 << 21}, at::kByte), c10::OutOfMemoryError);
  {
    const probe::MemoryMeter::Aside aside(meter);
    EXPECT_NO_THROW(at::empty({1 << 21}, at::kByte));
  }
  meter.set_limit(std::nullopt);
  EXPECT_EQ(meter.refusals(), refusals + 1);
  EXPECT_THAT(meter.peak_bytes(), ::testing::AllOf(::testing::Ge(1 << 19), ::testing::Le(1 << 20)));
}

}  // namespace
}  // namespace misstep::testing

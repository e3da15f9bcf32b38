// The trainer library, its watch and its replay on the stand-in device, with the CUDA kernels under emulation.

#include <gmock/gmock.h>

#include <thread>

#include "harness/support/temporary_folder.h"
#include "tests/emulation/emulated_gpu.h"
#include "tests/stand_in/device.h"
#include "tests/trainer/toy_problem.h"
#include "trainer/diagnose/replay.h"
#include "trainer/distributed/backend.h"

namespace misstep::testing {
namespace {

class OnStandIn : public ::testing::Test {
 protected:
  OnStandIn() { set_extension_kernels(emulation::blocking_kernels); }

  /// The toy's data stays on the host, as a loader's does.
  static std::unique_ptr<Toy> toy_on(at::Device device, double dropout = 0) {
    auto toy = std::make_unique<Toy>(/*batch_norm=*/true, dropout);
    toy->to(device);
    return toy;
  }

  /// Not the current one, which a forgotten guard would use.
  const at::Device device_{stand_in::kType, 1};
  TemporaryFolder folder_;
};

TEST_F(OnStandIn, TheDeviceRefusesHostTensorsAndHasAnAutogradThread) {
  const at::Tensor weight = at::ones({3}, device_).requires_grad_();
  EXPECT_THROW(weight + at::ones({3}), c10::Error);
  EXPECT_THROW(weight + at::ones({3}, at::Device(stand_in::kType, 0)), c10::Error);
  std::thread::id ran_on = std::this_thread::get_id();
  weight.register_hook([&](const at::Tensor& /*gradient*/) { ran_on = std::this_thread::get_id(); });
  weight.sum().backward();
  EXPECT_NE(ran_on, std::this_thread::get_id());
}

TEST_F(OnStandIn, TheTrainerTakesTheStepsThatItTakesOnTheCpu) {
  const Policy policy{.accumulation = 2, .optimizer = {.name = OptimizerPolicy::Name::sgd, .lr = 0.1}, .ema = 0.9};
  const auto there = toy_on(device_);
  const auto here = toy_on(at::kCPU);
  const at::Tensor untrained = here->state();
  train(*there, policy, {.batch_size = 8});
  train(*here, policy, {.batch_size = 8});
  EXPECT_TRUE(at::allclose(there->state().cpu(), here->state(), 0, 1e-5));
  EXPECT_FALSE(at::allclose(untrained, here->state(), 0, 1e-2));
}

TEST_F(OnStandIn, AResumeWithDropoutEndsWithTheSameBits) {
  const Policy policy{
      .precision = Precision::fp16, .accumulation = 2, .checkpoint = {{.every = 2}}, .scaler = {{.initial = 256}}};
  const TrainerOptions options{.batch_size = 8, .checkpoint_folder = folder_.path()};
  const auto unbroken = toy_on(device_, 0.3);
  train(*unbroken, policy, options);

  const auto resumed = toy_on(device_, 0.3);
  TensorData data = resumed->data();
  Trainer trainer(policy, resumed->model(), data, options);
  ASSERT_TRUE(trainer.resume_latest());
  EXPECT_EQ(trainer.progress().updates, 2);
  trainer.run();
  EXPECT_TRUE(at::equal(resumed->state(), unbroken->state()));
}

TEST_F(OnStandIn, ANanInBackwardIsSavedAndReplayedToItsOperation) {
  const auto toy = toy_on(device_, 0.2);
  toy->targets[21].zero_();
  Model model = toy->model();
  model.loss = [&, plain = model.loss](const Batch& batch, ForwardPass& pass) {
    return plain(batch, pass) + (batch.tensors[1] * (2 + toy->second->bias)).square().sqrt().mean();
  };
  TensorData data = toy->data();
  Trainer({.accumulation = 2, .activation_checkpointing = true}, model, data,
          {.batch_size = 4, .shuffle = false, .watch_folder = folder_.path()})
      .run();
  const std::string told = to_text(replay_capsule(std::filesystem::directory_iterator(folder_.path())->path(), model));
  EXPECT_THAT(told, ::testing::StartsWith("rank 0, batch 5: aten::div in SqrtBackward0"));
  EXPECT_THAT(told, ::testing::HasSubstr("samples:  1\n"));
}

}  // namespace
}  // namespace misstep::testing

#include <gmock/gmock.h>

#include "tests/trainer/toy_problem.h"
#include "trainer/presets.h"

namespace misstep::testing {
namespace {

TEST(Trainer, FitsAUsersModuleInEveryPrecision) {
  for (const Precision precision : {Precision::fp32, Precision::bf16, Precision::fp16}) {
    Toy toy;
    WindowCollector seen;
    const Policy policy{.precision = precision, .accumulation = 3, .optimizer = {.lr = 0.03}};
    EXPECT_EQ(train(toy, policy, {.batch_size = 16, .epochs = 150, .observer = &seen}), StopReason::none);
    EXPECT_LT(seen.windows.back().loss, seen.windows.front().loss / 20);
  }
}

TEST(Trainer, ActivationCheckpointingChangesNoBit) {
  for (const Precision precision : {Precision::fp32, Precision::bf16}) {
    Toy plain(/*batch_norm=*/true, /*dropout_rate=*/0.3);
    Toy recomputed(/*batch_norm=*/true, /*dropout_rate=*/0.3);
    train(plain, {.precision = precision}, {.batch_size = 8});
    train(recomputed, {.precision = precision, .activation_checkpointing = true}, {.batch_size = 8});
    EXPECT_TRUE(at::equal(plain.state(), recomputed.state()));
  }
}

TEST(Trainer, SplittingABatchKeepsTheUpdate) {
  Toy whole;
  Toy split;
  std::vector<std::int64_t> sizes;
  split.before_forward = [&](const Batch& batch) {
    sizes.push_back(batch.samples());
    TORCH_CHECK_WITH(OutOfMemoryError, batch.samples() <= 2, "too large");
  };
  const Policy policy{.accumulation = 2, .optimizer = {.name = OptimizerPolicy::Name::sgd, .lr = 0.1}};
  train(whole, policy, {.batch_size = 5});
  train(split, policy, {.batch_size = 5});
  EXPECT_THAT(std::span(sizes).first(6), ::testing::ElementsAre(5, 2, 3, 1, 2, 5));
  EXPECT_TRUE(at::allclose(whole.state(), split.state(), 0, 1e-6));
}

TEST(Trainer, HonoursParameterGroups) {
  Toy toy;
  const at::Tensor first = toy.first->weight.detach().clone();
  const at::Tensor second = toy.second->weight.detach().clone();
  Model model = toy.model();
  for (Parameter& parameter : model.parameters) parameter.lr_factor = parameter.name.starts_with("first") ? 0 : 1;
  TensorData data = toy.data();
  Trainer({}, model, data).run();
  EXPECT_TRUE(at::equal(toy.first->weight, first));
  EXPECT_FALSE(at::equal(toy.second->weight, second));
}

TEST(Trainer, WaitsForTheDeviceOncePerWindowUnlessThePolicyActsOnEachLoss) {
  const auto syncs_in_twelve_batches = [](Policy policy) {
    Toy toy;
    WindowCollector seen;
    policy.precision = Precision::fp16;
    policy.accumulation = 4;
    train(toy, policy, {.batch_size = 4, .observer = &seen});
    return seen.host_syncs;
  };
  EXPECT_EQ(syncs_in_twelve_batches({.bad_loss = BadLoss::backward}), 3);
  EXPECT_EQ(syncs_in_twelve_batches({.bad_loss = BadLoss::drop_batch}), 12 + 3);
  EXPECT_EQ(syncs_in_twelve_batches(preset("speechbrain")), 12 + 3);
}

TEST(Trainer, HoldsTheScaleAndThePatienceCountAsTensors) {
  Toy toy;
  toy.targets.fill_(std::nan(""));
  TensorData data = toy.data();
  Trainer trainer({.precision = Precision::fp16, .bad_loss = BadLoss::backward}, toy.model(), data, {.batch_size = 2});
  EXPECT_EQ(trainer.run(), StopReason::patience);
  EXPECT_EQ(trainer.patience_count().item<int>(), 11);
  EXPECT_EQ(trainer.loss_scale().item<float>(), 65536 >> 11);
}

TEST(Trainer, ExplainsWhatItCannotTrain) {
  const auto refused = [](const char* cause) {
    return ::testing::ThrowsMessage<std::invalid_argument>(::testing::HasSubstr(cause));
  };
  Toy toy;
  EXPECT_THAT([&] { train(toy, {.ranks = 2}, {}); }, refused("2 ranks and the communicator 1"));
  EXPECT_THAT([&] { train(toy, {.clip_norm = -1}, {}); }, refused("clip_norm must be positive"));
  EXPECT_THAT([&] { train(toy, {}, {.batch_size = 0}); }, refused("at least 1"));
  toy.to(at::kDouble);
  EXPECT_THAT([&] { train(toy, {}, {}); }, refused("\"first.weight\" must be an fp32 leaf"));
}

}  // namespace
}  // namespace misstep::testing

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

/// With a NaN sample, backward passes that fail halfway, and a layer that gets no gradient in every third pass.
at::Tensor train_eventfully(const Policy& policy, bool fused) {
  Toy toy;
  toy.targets[9].fill_(std::nan(""));
  Model model = toy.model();
  model.loss = [&toy, passes = 0](const Batch& batch, ForwardPass& /*pass*/) mutable {
    at::Tensor features = toy.hidden(batch.tensors[0]);
    if (++passes % 3 == 0) features = features.detach();
    if (passes % 7 < 2 && features.requires_grad()) {
      features.register_hook([](const at::Tensor& /*gradient*/) { TORCH_CHECK_WITH(OutOfMemoryError, false, "full"); });
    }
    return at::mse_loss(toy.second(features), batch.tensors[1]);
  };
  TensorData data = toy.data();
  Trainer trainer(policy, model, data, {.batch_size = 4, .epochs = 3, .fused_accumulation = fused});
  trainer.run();
  EXPECT_GT(trainer.progress().updates, 3);
  EXPECT_FALSE(trainer.state().gradients.any().item<bool>());
  return toy.state();
}

TEST(Trainer, FusedAccumulationChangesNoBit) {
  for (const std::int64_t accumulation : {1, 2, 3}) {
    for (const BadGrads bad_grads : {BadGrads::skip, BadGrads::zero}) {
      const Policy policy{.accumulation = accumulation, .bad_loss = BadLoss::backward, .bad_grads = bad_grads};
      EXPECT_TRUE(at::equal(train_eventfully(policy, true), train_eventfully(policy, false))) << accumulation;
    }
  }
}

TEST(Trainer, NoticesAnObserverThatEditsTheGradient) {
  struct Spoiler : WindowCollector {
    void on_gradients_final() override {
      if (windows.size() == 1) edit();
    }
    std::function<void()> edit;
  };
  for (const bool through_pointer : {false, true}) {
    Toy toy;
    Spoiler seen;
    TensorData data = toy.data();
    const auto fused = through_pointer ? std::nullopt : std::optional(true);
    Trainer trainer({}, toy.model(), data, {.batch_size = 16, .observer = &seen, .fused_accumulation = fused});
    seen.edit = [&] {
      if (through_pointer) *trainer.state().gradients.data_ptr<float>() = std::nanf("");
      if (!through_pointer) trainer.gradients().back().fill_(std::nan(""));
    };
    trainer.run();
    EXPECT_EQ(trainer.progress().updates, 2);
    EXPECT_FALSE(seen.windows.at(1).applied);
  }
}

TEST(Trainer, FusesTheAccumulationOfAModelWithSparseGradients) {
  const auto norm_of_last_window = [](bool fused) {
    const at::Tensor table = at::ones({8, 3}).requires_grad_();
    const Model model{.parameters = {{"table", table}}, .loss = [&](const Batch& batch, ForwardPass& /*pass*/) {
                        return at::embedding(table, batch.tensors[0], -1, false, /*sparse=*/true).square().mean();
                      }};
    TensorData data({{at::arange(8)}});
    WindowCollector seen;
    Trainer({}, model, data, {.batch_size = 2, .observer = &seen, .fused_accumulation = fused}).run();
    return seen.windows.back().gradient_norm;
  };
  EXPECT_GT(norm_of_last_window(false), 0);
  EXPECT_EQ(norm_of_last_window(true), norm_of_last_window(false));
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

// Evaluation, early stopping, spikes and requests to stop, in the library as a user has it.

#include <gmock/gmock.h>

#include "harness/support/temporary_folder.h"
#include "tests/trainer/toy_problem.h"

namespace misstep::testing {
namespace {

/// Replaces the validation losses with its own, and has the true ones measured.
struct ScriptedLosses : WindowCollector {
  explicit ScriptedLosses(std::vector<double> losses = {}) : losses(std::move(losses)) {}
  double on_validation_loss(double loss, std::int64_t /*units*/) override {
    measured.push_back(loss);
    return losses.empty() ? loss : losses.at(measured.size() - 1);
  }
  void on_evaluation_end(const EvaluationResult& result) override { were_best.push_back(result.is_best); }

  std::vector<double> losses;
  std::vector<double> measured;
  std::vector<bool> were_best;
};

TEST(Evaluation, MeasuresTheMeanLossInEvalModeAndChangesNothing) {
  Toy plain(/*batch_norm=*/true);
  train(plain, {}, {.batch_size = 5, .epochs = 2});

  Toy toy(/*batch_norm=*/true);
  TensorData validation = toy.data();
  ScriptedLosses observer;
  train(toy, {}, {.batch_size = 5, .epochs = 2, .observer = &observer, .validation = &validation});
  EXPECT_TRUE(at::allclose(toy.state(), plain.state(), 1e-6, 1e-7));
  ASSERT_EQ(observer.measured.size(), 2U);
  toy.eval();
  EXPECT_NEAR(observer.measured[1], at::mse_loss(toy.second(toy.hidden(toy.inputs)), toy.targets).item<double>(), 1e-6);
}

TEST(Evaluation, LeavesAFrozenLayerFrozen) {
  Toy toy(/*batch_norm=*/true);
  toy.norm->eval();
  TensorData validation = toy.data();
  train(toy, {}, {.batch_size = 8, .epochs = 2, .validation = &validation});
  EXPECT_TRUE(toy.is_training());
  EXPECT_EQ(toy.norm->num_batches_tracked.item<std::int64_t>(), 0);
}

TEST(EarlyStop, CountsNansTiesAndSmallGainsAndKeepsTheBest) {
  const TemporaryFolder folder;
  const Policy policy{.checkpoint = {{.every = 100}}, .early_stop = {{.patience = 3, .min_delta = 0.1}}};
  Toy toy;
  TensorData data = toy.data();
  ScriptedLosses observer({NAN, 5, 6, 4, NAN, 4, 3.95, 0});
  const TrainerOptions options{
      .batch_size = 24, .epochs = 8, .checkpoint_folder = folder.path(), .observer = &observer, .validation = &data};
  EXPECT_EQ(train(toy, policy, options), StopReason::early_stop);
  EXPECT_THAT(observer.were_best, ::testing::ElementsAre(false, true, false, true, false, false, false));

  Trainer best(policy, toy.model(), data, options);
  best.resume(best_checkpoint_path(folder.path()));
  EXPECT_EQ(best.progress().window, 8);
  EXPECT_EQ(best.track_record().best_loss, 4);
}

TEST(EarlyStop, IsRefusedWithoutValidationData) {
  Toy toy;
  EXPECT_THROW(train(toy, {.early_stop = EarlyStopPolicy{}}, {}), std::invalid_argument);
}

TEST(Spike, IsSkippedOnceThereIsAMedianAndCountsTowardPatience) {
  Toy toy;
  int batches = 0;
  toy.before_forward = [&](const Batch& batch) {
    ++batches;
    if (batches == 2 || batches > 6) batch.tensors[1].mul_(1e4);
  };
  WindowCollector observer;
  const Policy policy{.patience = {{.limit = 2}}, .spike = {{.factor = 100, .windows = 3}}};
  EXPECT_EQ(train(toy, policy, {.batch_size = 4, .observer = &observer}), StopReason::patience);
  std::string fates;
  for (const WindowResult& window : observer.windows) fates += window.applied ? 'a' : window.spike ? 's' : '?';
  EXPECT_EQ(fates, "aaaaaasss");
}

TEST(StopRequest, FinishesTheWindowAndLosesNoWork) {
  const TemporaryFolder folder;
  const Policy policy{.accumulation = 3, .checkpoint = {{.every = 100}}, .spike = {{.windows = 1}}};
  Toy unbroken;
  train(unbroken, policy, {.batch_size = 4, .checkpoint_folder = folder.path()});

  std::atomic<bool> request = false;
  const TrainerOptions options{.batch_size = 4, .checkpoint_folder = folder.path(), .stop_request = &request};
  Toy stopped;
  int batches = 0;
  stopped.before_forward = [&](const Batch& /*batch*/) { request = ++batches >= 4; };
  EXPECT_EQ(train(stopped, policy, options), StopReason::requested);
  EXPECT_EQ(batches, 6);

  request = false;
  Toy resumed;
  TensorData data = resumed.data();
  Trainer trainer(policy, resumed.model(), data, options);
  trainer.resume_latest();
  EXPECT_EQ(trainer.progress().batch, 6);
  EXPECT_EQ(trainer.track_record().norms.size(), 1U);
  EXPECT_EQ(trainer.run(), StopReason::none);
  EXPECT_TRUE(at::equal(resumed.state(), unbroken.state()));
}

}  // namespace
}  // namespace misstep::testing

#include <gmock/gmock.h>

#include <fstream>

#include "harness/support/temporary_folder.h"
#include "tests/trainer/toy_problem.h"
#include "trainer/storage/atomic_file.h"

namespace misstep::testing {
namespace {

namespace fs = std::filesystem;

class Checkpoints : public ::testing::Test {
 protected:
  [[nodiscard]] TrainerOptions options(Observer* observer = nullptr) const {
    return {.batch_size = 4, .epochs = 2, .checkpoint_folder = folder_.path(), .observer = observer};
  }

  [[nodiscard]] std::vector<std::string> files() const {
    std::vector<std::string> names;
    for (const auto& entry : fs::directory_iterator(folder_.path())) names.push_back(entry.path().filename());
    std::ranges::sort(names);
    return names;
  }

  /// The refusal's message. The model must be untouched by it.
  [[nodiscard]] std::string refusal(const fs::path& path, bool batch_norm = false) const {
    Toy toy(batch_norm);
    TensorData data = toy.data();
    Trainer trainer(policy_, toy.model(), data, options());
    const at::Tensor before = toy.state();
    try {
      trainer.resume(path);
    } catch (const std::runtime_error& error) {
      return at::equal(toy.state(), before) ? error.what() : "changed the model";
    }
    return "accepted";
  }

  TemporaryFolder folder_;
  Policy policy_{.precision = Precision::fp16,
                 .accumulation = 2,
                 .schedule = {SchedulePolicy::Name::cosine},
                 .ema = 0.9,
                 .checkpoint = {{.every = 4, .keep = 2}},
                 .scaler = {{.initial = 64, .interval = 3}}};
};

TEST_F(Checkpoints, AResumedRunEndsAsAnUnbrokenOne) {
  Toy unbroken(/*batch_norm=*/true, /*dropout_rate=*/0.2);
  WindowCollector all;
  train(unbroken, policy_, options(&all));
  EXPECT_THAT(files(), ::testing::ElementsAre("window-00000008.safetensors", "window-00000012.safetensors"));

  Toy resumed(/*batch_norm=*/true, /*dropout_rate=*/0.2);
  WindowCollector rest;
  TensorData data = resumed.data();
  Trainer trainer(policy_, resumed.model(), data, options(&rest));
  trainer.resume(folder_.path() / files()[0]);
  trainer.run();
  EXPECT_EQ(rest.windows.size(), 4U);
  EXPECT_EQ(rest.windows.back().scale, all.windows.back().scale);
  EXPECT_TRUE(at::equal(resumed.state(), unbroken.state()));
}

TEST_F(Checkpoints, NonFiniteStateIsNotSavedAndTheLastGoodOneStays) {
  Toy toy;
  int batches = 0;
  toy.before_forward = [&](const Batch& batch) {
    if (++batches == 10) batch.tensors[1].fill_(std::nan(""));
  };
  WindowCollector seen;
  train(toy, {.accumulation = 2, .checkpoint = {{4, 1}}, .bad_loss = BadLoss::backward, .bad_grads = BadGrads::apply},
        options(&seen));
  EXPECT_THAT(files(), ::testing::ElementsAre("window-00000004.safetensors"));
  EXPECT_THAT(seen.refused, ::testing::ElementsAre("model.first.bias", "model.first.bias"));
}

TEST_F(Checkpoints, AForeignPoisonedDamagedOrCutOffFileIsRefusedWithItsCause) {
  Toy toy;
  train(toy, policy_, options());
  const fs::path path = *latest_checkpoint(folder_.path());
  EXPECT_EQ(refusal(path), "accepted");
  EXPECT_THAT(refusal(path, /*batch_norm=*/true), ::testing::HasSubstr("it has no \"ema.norm.bias\""));

  const TensorFile poisoned = read_safetensors(path);
  poisoned.tensors.at("model.second.bias").fill_(HUGE_VAL);
  write_safetensors(folder_.path() / "poisoned", poisoned);
  EXPECT_THAT(refusal(folder_.path() / "poisoned"), ::testing::HasSubstr("\"model.second.bias\" is not finite"));

  std::fstream(path, std::ios::in | std::ios::out).seekp(-8, std::ios::end) << "damage";
  EXPECT_THAT(refusal(path), ::testing::HasSubstr("its checksum is wrong"));
  fs::resize_file(path, fs::file_size(path) - 1);
  EXPECT_THAT(refusal(path), ::testing::HasSubstr("it is cut off"));
}

TEST_F(Checkpoints, TheLatestUsableOneIsResumedAndAKilledWritersFileIsRemoved) {
  Toy toy;
  TensorData data = toy.data();
  Trainer trainer(policy_, toy.model(), data, options());
  EXPECT_FALSE(trainer.resume_latest());
  trainer.run();
  // No process has a number this high.
  std::ofstream(folder_.path() / ".misstep-99999999-0.partial") << "half";
  fs::resize_file(checkpoint_path(folder_.path(), 12), 100);
  EXPECT_EQ(trainer.resume_latest(), checkpoint_path(folder_.path(), 8));
  EXPECT_EQ(files().size(), 2U);
  fs::resize_file(checkpoint_path(folder_.path(), 8), 100);
  EXPECT_THAT([&] { trainer.resume_latest(); },
              ::testing::ThrowsMessage<std::runtime_error>(::testing::HasSubstr("it is cut off")));
}

TEST_F(Checkpoints, EachRankGetsItsOwnStateFromTheStoredSampleAndANewRankThatOfRank0) {
  const auto mean_of_rank = [](int rank) {
    const TensorFile file = read_safetensors(MISSTEP_FORMAT_SAMPLES "/checkpoint-1-ranks.safetensors");
    Checkpoint state{file.tensors};
    std::erase_if(state.tensors, [](const auto& entry) { return entry.first.starts_with("rank"); });
    read_checkpoint(MISSTEP_FORMAT_SAMPLES "/checkpoint-1-ranks.safetensors", state, rank);
    return std::pair(state.tensors.at("model.layers.0.norm.running_mean")[0].item<float>(),
                     state.progress.exhausted_epoch);
  };
  EXPECT_NE(mean_of_rank(1).first, mean_of_rank(0).first);
  EXPECT_EQ(mean_of_rank(1).second, 0);
  EXPECT_EQ(mean_of_rank(2), mean_of_rank(0));
}

TEST_F(Checkpoints, TheStoredSampleOfFormat1Resumes) {
  Toy toy;
  TensorData data = toy.data();
  Trainer trainer(policy_, toy.model(), data, options());
  trainer.resume(MISSTEP_FORMAT_SAMPLES "/checkpoint-1.safetensors");
  EXPECT_EQ(trainer.progress().batch, 16);
  EXPECT_EQ(trainer.loss_scale().item<float>(), 256);
  EXPECT_EQ(trainer.run(), StopReason::none);
}

TEST_F(Checkpoints, TheStoredSampleWithATrackRecordGivesAllOfIt) {
  const fs::path sample = MISSTEP_FORMAT_SAMPLES "/checkpoint-1-record.safetensors";
  Checkpoint state{read_safetensors(sample).tensors};
  read_checkpoint(sample, state, /*rank=*/0);
  const TrackRecord stored{{0.6196841536505173, 1.2749942375099421, 1.1894165310233518}, 1.7328790426254272F, 1, 12};
  EXPECT_EQ(state.record, stored);
}

TEST_F(Checkpoints, AWriteThatIsNotCommittedLeavesTheOldFile) {
  std::ofstream(folder_.path() / "file") << "old";
  AtomicFile(folder_.path() / "file").write("half of the new");
  EXPECT_THAT(files(), ::testing::ElementsAre("file"));
  EXPECT_EQ(fs::file_size(folder_.path() / "file"), 3U);
}

}  // namespace
}  // namespace misstep::testing

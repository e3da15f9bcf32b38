#include <gmock/gmock.h>
#include <sys/resource.h>

#include <fstream>

#include "harness/support/temporary_folder.h"
#include "tests/trainer/toy_problem.h"
#include "trainer/diagnose/capsule.h"
#include "trainer/diagnose/replay.h"

namespace misstep::testing {
namespace {

struct CapsuleCollector : Observer {
  void on_capsule_saved(const std::filesystem::path& path) override { saved.push_back(path); }
  void on_capsule_failed(std::string_view cause) override { failures.emplace_back(cause); }

  std::vector<std::filesystem::path> saved;
  std::vector<std::string> failures;
};

/// The toy, with a term that takes the root of each target's square. Sample 21 is in batch 5, and its target is 0.
struct Rooted {
  explicit Rooted(bool logarithm = false) : model(toy.model()) {
    toy.targets[21].zero_();
    model.loss = [this, logarithm, plain = model.loss](const Batch& batch, ForwardPass& pass) {
      const at::Tensor size = (batch.tensors[1] * (2 + toy.second->bias)).square();
      return plain(batch, pass) + (logarithm ? size.log() : size.sqrt()).mean();
    };
  }

  Toy toy{/*batch_norm=*/true, /*dropout_rate=*/0.2};
  Model model;
};

class Watching : public ::testing::Test {
 protected:
  /// Returns the state that the run ends with.
  at::Tensor run(bool logarithm, const Policy& policy, const std::filesystem::path& folder) {
    Rooted rooted(logarithm);
    TensorData data = rooted.toy.data();
    Trainer(policy, rooted.model, data,
            {.batch_size = 4, .epochs = 2, .shuffle = false, .observer = &seen_, .watch_folder = folder})
        .run();
    return rooted.toy.state();
  }

  static std::string refusal(const std::filesystem::path& path, const Model& model) {
    try {
      replay_capsule(path, model);
    } catch (const std::runtime_error& error) {
      return error.what();
    }
    return "accepted";
  }

  TemporaryFolder folder_;
  CapsuleCollector seen_;
};

TEST_F(Watching, TheFirstBadWindowIsSavedAndTheRunGoesOnUnchanged) {
  const Policy policy{.accumulation = 2};
  EXPECT_TRUE(at::equal(run(false, policy, folder_.path()), run(false, policy, "")));
  ASSERT_EQ(seen_.saved.size(), 1U);
  const Capsule capsule = read_capsule(seen_.saved[0]);
  EXPECT_EQ(std::tuple(capsule.window, capsule.passes.size(), capsule.losses.size()), std::tuple(2, 2U, 2U));

  const Replay replay = replay_capsule(seen_.saved[0], Rooted().model);
  EXPECT_EQ(replay.batch, 5);
  EXPECT_THAT(to_text(replay), ::testing::HasSubstr("aten::div in SqrtBackward0 made a non-finite value"));
  EXPECT_THAT(to_text(replay), ::testing::HasSubstr("samples:  1\n"));
}

TEST_F(Watching, ALoopThatAppliesTheNanStillLeavesItsLastGoodWeights) {
  const Policy careless{.bad_loss = BadLoss::backward, .bad_grads = BadGrads::apply};
  EXPECT_TRUE(run(true, careless, folder_.path()).isnan().any().item<bool>());
  for (const auto& [name, tensor] : read_capsule(seen_.saved.at(0)).model) EXPECT_EQ(nonfinite_kinds(tensor), 0U);
  EXPECT_THAT(to_text(replay_capsule(seen_.saved[0], Rooted(true).model)), ::testing::HasSubstr("aten::log made"));
  EXPECT_THAT(to_text(replay_capsule(seen_.saved[0], Rooted().toy.model())), ::testing::HasSubstr("did not come back"));
}

TEST_F(Watching, ABackOffIsRoutineUntilTheScaleCanFallNoFurther) {
  run(false, {.precision = Precision::fp16, .scaler = {{.initial = 0x1p20}}}, folder_.path());
  EXPECT_THAT(seen_.saved, ::testing::IsEmpty());
  run(false, {.precision = Precision::fp16, .scaler = {{.initial = 2}}}, folder_.path());
  EXPECT_EQ(read_capsule(seen_.saved.at(0)).batch, 17);
}

TEST_F(Watching, AnInnocentRanksCapsuleLeadsToTheGuiltyOnes) {
  run(false, {.accumulation = 2}, folder_.path());
  const std::filesystem::path path = seen_.saved.at(0);
  Capsule guilty = read_capsule(path);
  guilty.ranks = 2;
  Capsule innocent = guilty;
  innocent.passes.pop_back();
  write_capsule(path, innocent);
  EXPECT_THAT(replay_capsule(path, Rooted().model).ranks_missing, ::testing::ElementsAre(1));
  guilty.rank = 1;
  write_capsule(capsule_of_rank(path, 1), guilty);
  EXPECT_THAT(to_text(replay_capsule(path, Rooted().model)), ::testing::StartsWith("rank 1, batch 5: aten::div"));
}

TEST_F(Watching, ADiskThatTakesNoMoreCostsOnlyTheCapsule) {
  // First, because OpenMP writes a file of its own when it starts.
  const at::Tensor unwatched = run(false, {}, "");
  rlimit before{};
  getrlimit(RLIMIT_FSIZE, &before);
  const rlimit small{1000, before.rlim_max};
  setrlimit(RLIMIT_FSIZE, &small);
  const at::Tensor watched = run(false, {}, folder_.path());
  setrlimit(RLIMIT_FSIZE, &before);
  EXPECT_TRUE(at::equal(watched, unwatched));
  EXPECT_THAT(seen_.failures, ::testing::ElementsAre(::testing::HasSubstr("cannot be written")));
  EXPECT_TRUE(std::filesystem::is_empty(folder_.path()));
}

TEST_F(Watching, ADamagedCutOffOrForeignCapsuleIsRefusedWithItsCause) {
  run(false, {}, folder_.path());
  const std::filesystem::path path = seen_.saved.at(0);
  const Rooted rooted;
  EXPECT_THAT(refusal(path, Toy().model()), ::testing::HasSubstr("this run has no \"norm.bias\""));
  EXPECT_THAT(refusal(MISSTEP_FORMAT_SAMPLES "/checkpoint-1.safetensors", rooted.model),
              ::testing::HasSubstr("not a misstep capsule"));

  std::ifstream input(path, std::ios::binary);
  const std::string bytes(std::istreambuf_iterator<char>(input), {});
  for (const std::size_t at : {bytes.rfind("\"F32\"") + 1, bytes.size() - 1}) {
    std::ofstream(path, std::ios::binary) << std::string(bytes).replace(at, 1, bytes[at] == 'I' ? "F" : "I");
    EXPECT_THAT(refusal(path, rooted.model), ::testing::HasSubstr("its checksum is wrong"));
  }
  std::filesystem::resize_file(path, bytes.size() - 1);
  EXPECT_THAT(refusal(path, rooted.model), ::testing::HasSubstr("it is cut off"));
}

TEST_F(Watching, TheStoredCapsuleOfFormat1Replays) {
  const Replay replay = replay_capsule(MISSTEP_FORMAT_SAMPLES "/capsule-1-libtorch.safetensors", Rooted().model);
  EXPECT_THAT(to_text(replay), ::testing::StartsWith("rank 0, batch 5: aten::div in SqrtBackward0"));
}

}  // namespace
}  // namespace misstep::testing

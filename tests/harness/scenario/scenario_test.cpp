#include <gmock/gmock.h>
#include <rapidcheck/gtest.h>

#include <fstream>

#include "harness/scenario/data_file.h"
#include "harness/scenario/fault_index.h"
#include "harness/scenario/suite.h"
#include "harness/support/temporary_folder.h"
#include "harness/support/text.h"
#include "tests/harness/scenario_text.h"
#include "trainer/presets.h"

namespace misstep::testing {
namespace {

class ScenarioFiles : public ::testing::Test {
 protected:
  std::filesystem::path write(const std::string& name, const std::string& text) {
    std::filesystem::path path = folder_.path() / name;
    std::filesystem::create_directories(path.parent_path());
    std::ofstream(path) << text;
    return path;
  }

  static std::vector<SuiteEntry> load(const std::filesystem::path& path, const std::vector<std::string>& sets = {}) {
    std::vector<Override> overrides;
    overrides.reserve(sets.size());
    for (const std::string& assignment : sets) overrides.push_back(parse_override(assignment, "--set"));
    return load_suite({path}, overrides, checker::property_names());
  }

  static std::vector<std::string> names(const std::vector<SuiteEntry>& suite) {
    std::vector<std::string> found;
    found.reserve(suite.size());
    for (const SuiteEntry& entry : suite) found.push_back(entry.scenario.name);
    return found;
  }

  TemporaryFolder folder_;
};

TEST(ScenarioKeys, DefaultToTheSafePreset) {
  const Scenario scenario = scenario_of("{}");
  EXPECT_EQ(to_json(scenario.trainer), to_json(preset("safe")));
  EXPECT_EQ(scenario.workload.samples, 96);
  EXPECT_EQ(scenario.workload.batch_size, 4);
  EXPECT_EQ(scenario.trainer.optimizer.lr, 1e-3);
}

TEST(ScenarioKeys, OverrideAPresetAtAnyDepth) {
  const Policy policy =
      scenario_of(R"({"trainer": {"scaler": {"initial": 8}, "clip_norm": null, "preset": "deepspeed"}})").trainer;
  EXPECT_EQ(policy.scaler->initial, 8);
  EXPECT_EQ(policy.scaler->hysteresis, 2);
  EXPECT_FALSE(policy.clip_norm);
}

TEST(ScenarioKeys, ChooseAPresetsValuesByPrecisionAndShape) {
  EXPECT_EQ(scenario_of(R"({"trainer": {"preset": "megatron"}})").trainer.patience->limit, 0);
  EXPECT_FALSE(scenario_of(R"({"trainer": {"preset": "megatron", "precision": "fp16"}})").trainer.patience);
  EXPECT_EQ(
      scenario_of(R"({"trainer": {"preset": "fairseq", "ranks": 2, "accumulation": 8}})").trainer.scaler->interval,
      1024);
}

TEST(ScenarioKeys, SurviveBeingWrittenOut) {
  const Scenario scenario = scenario_of(R"({"seed": 18446744073709551615, "about": "\"é\"\n",
    "trainer": {"preset": "fairseq", "ema": 0.5, "checkpoint": {"every": 1e1}},
    "faults": [{"kind": "memory_limit", "bytes": "1.5MiB", "batch": {"from": 2}}, {"kind": "nan_grad", "batch": [1, 3.0]}],
    "expect": {"skipped": [], "first_nonfinite": {"phase": "backward"}}})");
  EXPECT_EQ(scenario.seed, UINT64_MAX);
  EXPECT_EQ(scenario.faults[0].bytes->count, 3 << 19);
  EXPECT_TRUE(scenario.faults[0].targets(0, 23));
  EXPECT_FALSE(scenario.faults[1].targets(0, 2));
  EXPECT_EQ(to_json(scenario_of(to_json(scenario))), to_json(scenario));
}

TEST_F(ScenarioFiles, ExtendMergesObjectsReplacesListsAndFindsDataBesideItsOwnFile) {
  write("bases/rows.csv", "1,2,a\n3,4,b\n5,6,a\n");
  write("bases/base.json",
        R"({"name": "base", "tags": ["a"], "workload": {"data": "rows.csv"}, "trainer": {"accumulation": 4}})");
  const auto suite =
      load(write("child.json", R"({"extends": "bases/base.json", "tags": ["b"], "trainer": {"ranks": 2}})"));
  const Scenario& scenario = suite.at(0).scenario;
  EXPECT_EQ(scenario.name, "child");
  EXPECT_EQ(scenario.tags, std::vector<std::string>{"b"});
  EXPECT_EQ(scenario.trainer.accumulation, 4);
  EXPECT_EQ(scenario.trainer.ranks, 2);
  EXPECT_EQ(scenario.workload.samples, 3);
}

TEST_F(ScenarioFiles, MatrixExpandsAndAnOverrideTakesItsAxis) {
  const auto file = write("m.json", R"({"matrix": {"trainer.precision": ["fp32", "fp16"], "seed": [1, 2]}})");
  EXPECT_THAT(names(load(file)),
              ::testing::ElementsAre("m[trainer.precision=fp32,seed=1]", "m[trainer.precision=fp32,seed=2]",
                                     "m[trainer.precision=fp16,seed=1]", "m[trainer.precision=fp16,seed=2]"));
  const auto narrowed = load(file, {"trainer.precision=bf16"});
  ASSERT_EQ(narrowed.size(), 2U);
  EXPECT_EQ(narrowed[1].scenario.trainer.precision, Precision::bf16);
  EXPECT_EQ(narrowed[1].scenario.seed, 2U);
}

TEST_F(ScenarioFiles, FoldersAreSortedFilteredAndSharded) {
  for (const char* name : {"b/two.json", "_base.json", "a.json", "b/one.json", "notes.txt"}) write(name, "{}");
  write("c.json", R"({"tags": ["x"]})");
  const auto suite = load(folder_.path());
  EXPECT_THAT(names(suite), ::testing::ElementsAre("a", "b/one", "b/two", "c"));
  EXPECT_THAT(names(select(suite, {.filters = {"*o*"}})), ::testing::ElementsAre("b/one", "b/two"));
  EXPECT_THAT(names(select(suite, {.tags = {"x"}})), ::testing::ElementsAre("c"));
  EXPECT_THAT(names(select(suite, {.shard = 2, .shards = 2})), ::testing::ElementsAre("b/one", "c"));
}

TEST_F(ScenarioFiles, TablesTakeHeadersQuotesAndAnyLineEnding) {
  const Table table =
      read_table(write("t.csv", "\xef\xbb\xbfx,y,kind\r\n1, \"2.5\",3\r\n\r\n-1,+1e2,\"a,b\"\r0,0,3.0"), {});
  EXPECT_EQ(table.features, (std::vector<double>{1, 2.5, -1, 100, 0, 0}));
  EXPECT_EQ(table.labels, (std::vector<std::int64_t>{0, 1, 0}));
}

TEST_F(ScenarioFiles, ColumnNumbersAreAHeaderAndNotARow) {
  EXPECT_EQ(read_table(write("t.csv", "0,1,2,target\n5,6,7,1\n"), {}).features, (std::vector<double>{5, 6, 7}));
}

TEST_F(ScenarioFiles, TextIsCutSoThatEveryByteAfterALinesFirstIsALabelOnce) {
  EXPECT_THAT(read_sequences(write("t.txt", "abcdefgh\nx\n\nyz"), {}, 3),
              ::testing::ElementsAre("abcd", "defg", "gh", "yz"));
}

TEST(Text, StaysText) {
  EXPECT_EQ(shell_word("a b'$(c)"), R"('a b'\''$(c)')");
  EXPECT_EQ(printable("é\x1b[2J\xff\n"), R"(é\x1b[2J\xff\x0a)");
}

RC_GTEST_PROP(FaultIndex, FindsWhatALookAtEveryFaultFinds, ()) {
  constexpr std::int64_t kBatches = 200;
  const auto number = rc::gen::resize(100, rc::gen::inRange<std::int64_t>(0, kBatches));
  std::vector<Fault> faults(*rc::gen::inRange(0, 8));
  for (Fault& fault : faults) {
    fault.batch.from = *number;
    if (*rc::gen::arbitrary<bool>()) fault.batch.to = *number;
    if (*rc::gen::arbitrary<bool>()) fault.batch.listed = *rc::gen::container<std::vector<std::int64_t>>(number);
  }
  const FaultIndex index(faults);
  for (std::int64_t batch = 0; batch <= kBatches; ++batch) {
    std::vector<std::int64_t> naming;
    for (std::int64_t place = 0; place < std::ssize(faults); ++place) {
      if (faults[place].batch.contains(batch)) naming.push_back(place);
    }
    RC_ASSERT(index.at(batch) == naming);
  }
}

}  // namespace
}  // namespace misstep::testing

#include <gtest/gtest.h>

#include <algorithm>
#include <filesystem>

#include "tests/trainer/kernels/samples.h"

namespace misstep::kernels::testing {
namespace {

constexpr std::size_t kCounts[] = {131'072, 200'003, 700'001};
constexpr int kThreads[] = {2, 3, 7};

TEST(Threads, DoNotChangeTheReductions) {
  for (const std::size_t count : kCounts) {
    const Floats values = noise(count, 1, count);
    const Runner serial(cpu_kernels(1));
    const Summary expected = serial.summarise(values, 64);
    for (const int threads : kThreads) {
      const Runner parallel(cpu_kernels(threads));
      EXPECT_EQ(parallel.measure(values).sum_squares, serial.measure(values).sum_squares);
      const auto [sum, stats] = parallel.accumulate(values, Store::replace_uncached, Floats(count, kNaN));
      EXPECT_TRUE(identical(sum, values));
      EXPECT_EQ(stats.sum_squares, serial.accumulate(values, Store::replace, values).second.sum_squares);
      const Summary summary = parallel.summarise(values, 64);
      EXPECT_TRUE(std::ranges::equal(summary.sketch, expected.sketch));
      EXPECT_EQ(summary.sum_squares, expected.sum_squares);
      EXPECT_EQ(summary.digest, expected.digest);
    }
  }
}

TEST(Threads, DoNotChangeTheUpdate) {
  for (const std::size_t count : kCounts) {
    const State state{noise(count, 1, 1), noise(count, 1, 2), noise(count, 1, 3), Floats(count, 1), noise(count, 1, 4)};
    const Group groups[] = {{70'001, count, 0.1, 0.1}, {0, 13, 0.2, 0}, {13, 70'001, 0.3, 0.2}};
    const Update settings{.groups = groups, .step = 3, .ema_decay = 0.9};
    for (const int apply : {0, 1}) {
      const Decision decision{.factor = 0.5, .apply = apply};
      const State expected = Runner(reference_kernels()).update(state, settings, decision);
      for (const int threads : kThreads) {
        EXPECT_TRUE(identical(Runner(cpu_kernels(threads)).update(state, settings, decision), expected))
            << count << " elements on " << threads << " threads";
      }
    }
  }
}

TEST(Threads, CountAndClearEveryElement) {
  for (const std::size_t count : kCounts) {
    const Floats values(count, kNaN);
    for (const int threads : kThreads) {
      const Runner parallel(cpu_kernels(threads));
      const GradientStats stats = parallel.measure(values);
      EXPECT_EQ(stats.nonfinite, count);
      EXPECT_TRUE(identical(parallel.clear_if_nonfinite(values, stats), Floats(count)));
    }
  }
}

std::ptrdiff_t running_threads() {
  return std::distance(std::filesystem::directory_iterator("/proc/self/task"), std::filesystem::directory_iterator());
}

// A process that has started OpenMP's threads can no longer fork its ranks.
TEST(Threads, AreNotStartedForASmallBuffer) {
  if (!std::filesystem::exists("/proc/self/task")) GTEST_SKIP() << "threads are counted through /proc";
  const std::ptrdiff_t before = running_threads();
  const Runner runner(cpu_kernels(64));
  const Floats values(100'000, 1);
  const Group group{.begin = 0, .end = values.size(), .lr = 1};
  EXPECT_EQ(runner.measure(values).sum_squares, 100'000);
  EXPECT_EQ(runner.summarise(values).sum_squares, 100'000);
  const Update settings{.optimizer = Optimizer::sgd, .groups = {&group, 1}};
  EXPECT_EQ(runner.update({values, values}, settings, {.factor = 1, .apply = 1}).weights.back(), 0);
  EXPECT_LE(running_threads(), before);
}

}  // namespace
}  // namespace misstep::kernels::testing

#include <ATen/ops/zeros_like.h>
#include <rapidcheck.h>

#include "tests/trainer/kernels/backends.h"
#include "tests/trainer/kernels/samples.h"

namespace misstep::kernels::testing {
namespace {

using Accumulate = BackendTest;

TEST_P(Accumulate, GivesATensBitsAndTheStatsOfTheSum) {
  EXPECT_TRUE(rc::check([&] {
    const std::size_t count = any_length();
    Floats gradient = any_finite_values(count);
    Floats sum = any_finite_values(count);
    maybe_poison(gradient);
    maybe_poison(sum);
    const Store store = *rc::gen::element(Store::add, Store::replace, Store::replace_uncached);
    runner().misalign(any_misalignment());
    const auto [after, stats] = runner().accumulate(gradient, store, sum);

    const at::Tensor before = store == Store::add ? to_tensor(sum) : at::zeros_like(to_tensor(sum));
    RC_ASSERT(identical(after, to_floats(before.add(to_tensor(gradient)))));
    const GradientStats expected = reference().measure(after);
    RC_ASSERT(is_close(stats.sum_squares, expected.sum_squares, 1e-11 * expected.sum_squares));
    RC_ASSERT(stats.nonfinite == expected.nonfinite);
  }));
}

TEST_P(Accumulate, ReplacesAStaleNanAndANegativeZeroAsAddingToZerosWould) {
  for (const Store store : {Store::replace, Store::replace_uncached}) {
    const auto [after, stats] = runner().accumulate(Floats(67, -0.0F), store, Floats(67, kNaN));
    EXPECT_TRUE(identical(after, Floats(67)));
    EXPECT_EQ(stats.sum_squares, 0);
    EXPECT_EQ(stats.nonfinite, 0);
  }
}

TEST_P(Accumulate, FindsASumThatOverflowsAtEveryPosition) {
  for (std::size_t position = 0; position < 53; ++position) {
    Floats values(53, 1);
    values[position] = 3e38F;
    ASSERT_EQ(runner().accumulate(values, Store::add, values).second.nonfinite, 1) << position;
  }
}

// Longer than one sweep of the largest CUDA grid.
TEST_P(Accumulate, CoversALongBuffer) {
  const Floats ones(4'300'001, 1);
  const auto [after, stats] = runner().accumulate(ones, Store::add, ones);
  EXPECT_TRUE(identical(after, Floats(ones.size(), 2)));
  EXPECT_EQ(stats.sum_squares, 4 * 4'300'001.0);
}

MISSTEP_TEST_ON_EVERY_BACKEND(Accumulate);

}  // namespace
}  // namespace misstep::kernels::testing

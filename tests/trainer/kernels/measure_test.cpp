#include <ATen/ops/isfinite.h>
#include <ATen/ops/linalg_vector_norm.h>
#include <rapidcheck.h>

#include <cfloat>
#include <cmath>

#include "tests/trainer/kernels/backends.h"
#include "tests/trainer/kernels/samples.h"

namespace misstep::kernels::testing {
namespace {

using Measure = BackendTest;

TEST_P(Measure, MatchesATenInDouble) {
  EXPECT_TRUE(rc::check([&] {
    Floats values = any_finite_values(any_length());
    maybe_poison(values);
    runner().misalign(any_misalignment());
    const GradientStats stats = runner().measure(values);

    const at::Tensor tensor = to_tensor(values);
    const auto norm = at::linalg_vector_norm(tensor.to(at::kDouble)).item<double>();
    RC_ASSERT(is_close(std::sqrt(stats.sum_squares), norm, 1e-11 * norm));
    RC_ASSERT(stats.nonfinite == at::isfinite(tensor).logical_not().sum().item<std::int64_t>());
  }));
}

TEST_P(Measure, GivesZeroForNothing) {
  const GradientStats stats = runner().measure({});
  EXPECT_EQ(stats.sum_squares, 0);
  EXPECT_EQ(stats.nonfinite, 0);
}

TEST_P(Measure, NeitherOverflowsNorUnderflows) {
  for (const float value : {FLT_TRUE_MIN, FLT_MIN, 1e20F, FLT_MAX}) {
    const GradientStats stats = runner().measure(Floats(5001, value));
    EXPECT_NEAR(stats.sum_squares / value / value, 5001, 1e-6) << value;
    EXPECT_EQ(stats.nonfinite, 0);
  }
}

TEST_P(Measure, FindsABadElementAtEveryPosition) {
  for (const float bad : {kNaN, kInf, -kInf}) {
    for (std::size_t position = 0; position < 163; ++position) {
      Floats values(163, 1);
      values[position] = bad;
      const GradientStats stats = runner().measure(values);
      ASSERT_EQ(stats.nonfinite, 1) << bad << " at " << position;
      ASSERT_TRUE(is_close(stats.sum_squares, std::abs(bad), 0)) << bad << " at " << position;
    }
  }
}

// Longer than one sweep of the largest CUDA grid.
TEST_P(Measure, CoversALongBuffer) {
  Floats values(4'300'001, 2);
  EXPECT_EQ(runner().measure(values).sum_squares, 4 * 4'300'001.0);
  values.front() = values.back() = kNaN;
  const GradientStats stats = runner().measure(values);
  EXPECT_EQ(stats.nonfinite, 2);
  EXPECT_TRUE(identical(runner().clear_if_nonfinite(values, stats), Floats(values.size())));
}

TEST_P(Measure, ClearsOnlyWhatItFoundToBeBad) {
  EXPECT_TRUE(rc::check([&] {
    Floats values = any_finite_values(any_length());
    maybe_poison(values);
    runner().misalign(any_misalignment());
    const bool clean = at::isfinite(to_tensor(values)).all().item<bool>();
    const Floats after = runner().clear_if_nonfinite(values, runner().measure(values));
    RC_ASSERT(identical(after, clean ? values : Floats(values.size())));
  }));
}

MISSTEP_TEST_ON_EVERY_BACKEND(Measure);

}  // namespace
}  // namespace misstep::kernels::testing

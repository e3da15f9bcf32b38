#include <ATen/ops/linalg_vector_norm.h>
#include <rapidcheck.h>

#include <algorithm>
#include <bit>
#include <cfloat>
#include <cmath>
#include <set>

#include "tests/trainer/kernels/backends.h"
#include "tests/trainer/kernels/samples.h"
#include "trainer/kernels/reduction_arithmetic.h"

namespace misstep::kernels::testing {
namespace {

using Summarise = BackendTest;

/// As a share of the buffer's norm.
constexpr double kSketchTolerance = 5e-7;
constexpr double kSquaresTolerance = 1e-6;

std::size_t any_position() {
  const auto base = *rc::gen::element<std::size_t>(0, std::size_t{1} << 33);
  return base + kSketchSize * any_between(0, 100);
}

double length_of(const double (&sketch)[kSketchSize]) {
  double sum = 0;
  for (const double slot : sketch) sum += slot * slot;
  return std::sqrt(sum);
}

void assert_close(const Summary& actual, const Summary& expected) {
  RC_ASSERT(actual.digest == expected.digest);
  RC_ASSERT(actual.nonfinite == expected.nonfinite);
  RC_ASSERT(is_close(actual.sum_squares, expected.sum_squares, kSquaresTolerance * expected.sum_squares));
  // Without a norm, what is left to compare is which slots are spoilt, and how.
  const double tolerance = expected.nonfinite > 0 ? DBL_MAX : kSketchTolerance * std::sqrt(expected.sum_squares);
  for (std::size_t slot = 0; slot < kSketchSize; ++slot) {
    RC_ASSERT(is_close(actual.sketch[slot], expected.sketch[slot], tolerance));
  }
}

TEST_P(Summarise, MatchesTheReferenceAndATen) {
  EXPECT_TRUE(rc::check([&] {
    Floats values = any_finite_values(any_length());
    maybe_poison(values);
    const std::size_t position = any_position();
    runner().misalign(any_misalignment());
    const Summary summary = runner().summarise(values, position);
    assert_close(summary, reference().summarise(values, position));

    const auto norm = at::linalg_vector_norm(to_tensor(values).to(at::kDouble)).item<double>();
    RC_ASSERT(is_close(std::sqrt(summary.sum_squares), norm, kSquaresTolerance * norm));
    RC_ASSERT(summary.nonfinite == std::ranges::count_if(values, [](float value) { return !std::isfinite(value); }));
  }));
}

// Longer than one sweep of the largest CUDA grid.
TEST_P(Summarise, CoversALongBuffer) {
  const Floats values = noise(4'300'001, 1, 1);
  const Summary actual = runner().summarise(values, 96);
  const Summary expected = reference().summarise(values, 96);
  EXPECT_EQ(actual.digest, expected.digest);
  for (std::size_t slot = 0; slot < kSketchSize; ++slot) {
    EXPECT_NEAR(actual.sketch[slot], expected.sketch[slot], kSketchTolerance * std::sqrt(expected.sum_squares));
  }
}

TEST_P(Summarise, AddsUpOverPieces) {
  EXPECT_TRUE(rc::check([&] {
    Floats values = any_finite_values(any_length());
    maybe_poison(values);
    const std::size_t position = any_position();
    const std::size_t cut = any_between(0, values.size() + 1) / kSketchSize * kSketchSize;
    const auto middle = values.begin() + static_cast<std::ptrdiff_t>(cut);
    const Summary tail = runner().summarise({middle, values.end()}, position + cut);
    assert_close(runner().summarise({values.begin(), middle}, position, tail), reference().summarise(values, position));
  }));
}

TEST_P(Summarise, SketchIsLinear) {
  EXPECT_TRUE(rc::check([&] {
    const Floats first = any_noise(any_length(), 1);
    const Floats second = any_noise(first.size(), 1);
    const float weight = *rc::gen::element(-1.0F, 0.3F, 65536.0F);
    Floats sum = first;
    for (std::size_t index = 0; index < sum.size(); ++index) sum[index] += weight * second[index];

    const Summary of_first = runner().summarise(first);
    const Summary of_second = runner().summarise(second);
    const Summary of_sum = runner().summarise(sum);
    const double norms = std::sqrt(of_first.sum_squares) + std::abs(weight) * std::sqrt(of_second.sum_squares);
    for (std::size_t slot = 0; slot < kSketchSize; ++slot) {
      const double expected = of_first.sketch[slot] + weight * of_second.sketch[slot];
      RC_ASSERT(is_close(of_sum.sketch[slot], expected, kSketchTolerance * norms));
    }
  }));
}

TEST_P(Summarise, SendsAnElementToItsOwnSlot) {
  for (const float value : {3.0F, FLT_TRUE_MIN, FLT_MAX, kInf, kNaN}) {
    for (std::size_t position = 0; position < 75; ++position) {
      Floats values(75);
      values[position] = value;
      const Summary summary = runner().summarise(values, kTileSize - kSketchSize);
      ASSERT_EQ(summary.nonfinite, std::isfinite(value) ? 0 : 1);
      for (std::size_t slot = 0; slot < kSketchSize; ++slot) {
        ASSERT_TRUE(is_close(std::abs(summary.sketch[slot]), slot == position % kSketchSize ? value : 0, 0))
            << value << " at " << position << ", slot " << slot;
      }
    }
  }
}

TEST_P(Summarise, PeriodicBuffersDoNotCancel) {
  for (const std::size_t count : {64, 96, 1024, 2048, 4096, 65536}) {
    for (const std::size_t half_period : {1, 2, 3, 16, 32, 64, 512, 1024, 2048, 65536}) {
      Floats values(count);
      for (std::size_t index = 0; index < count; ++index) values[index] = index / half_period % 2 == 0 ? 1 : -1;
      const Summary summary = runner().summarise(values);
      const double kept = length_of(summary.sketch) / std::sqrt(summary.sum_squares);
      EXPECT_GT(kept, 0.4) << count << " elements, changing sign every " << half_period;
      EXPECT_LT(kept, 2) << count << " elements, changing sign every " << half_period;
    }
  }
}

TEST_P(Summarise, DigestSeesEveryBit) {
  EXPECT_TRUE(rc::check([&] {
    Floats values = any_finite_values(any_between(1, 2100));
    maybe_poison(values);
    const std::uint64_t before = runner().summarise(values).digest;
    float& victim = values[any_between(0, values.size())];
    victim = std::bit_cast<float>(std::bit_cast<std::uint32_t>(victim) ^ (1U << any_between(0, 32)));
    RC_ASSERT(runner().summarise(values).digest != before);
  }));
}

TEST_P(Summarise, DigestSeesStructuredChanges) {
  const Floats original = noise(4 * kTileSize, 1, 2);
  std::set<std::uint64_t> digests{runner().summarise(original).digest};
  const auto is_new = [&](const Floats& values) { return digests.insert(runner().summarise(values).digest).second; };

  for (const std::size_t distance : {1, 2, 8, 32, 1024, 2048}) {
    for (std::size_t index = 0; index < 8; ++index) {
      Floats swapped = original;
      std::swap(swapped[index], swapped[index + distance]);
      EXPECT_TRUE(is_new(swapped)) << "swap of " << index << " and " << index + distance;
      Floats flipped = original;
      flipped[index] *= -1;
      flipped[index + distance] *= -1;
      EXPECT_TRUE(is_new(flipped)) << "signs of " << index << " and " << index + distance;
    }
    Floats rotated = original;
    std::ranges::rotate(rotated, rotated.begin() + static_cast<std::ptrdiff_t>(distance));
    EXPECT_TRUE(is_new(rotated)) << "rotation by " << distance;
  }
  for (const float factor : {-1.0F, 2.0F, 0.5F, 0.0F}) {
    Floats scaled = original;
    for (float& value : scaled) value *= factor;
    EXPECT_TRUE(is_new(scaled)) << "factor " << factor;
  }
  EXPECT_TRUE(is_new(Floats(original.size())));
}

MISSTEP_TEST_ON_EVERY_BACKEND(Summarise);

// This is what makes a swap within a tile certain to be seen.
TEST(DigestKeys, DifferWithinATile) {
  std::set<std::uint32_t> multipliers;
  for (std::size_t offset = 0; offset < kTileSize; ++offset) multipliers.insert(offset_key(offset).multiplier);
  EXPECT_EQ(multipliers.size(), kTileSize);
}

}  // namespace
}  // namespace misstep::kernels::testing

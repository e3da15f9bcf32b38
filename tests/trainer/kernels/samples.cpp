#include "tests/trainer/kernels/samples.h"

#include <ATen/ops/empty.h>
#include <rapidcheck.h>

#include <algorithm>
#include <bit>
#include <cfloat>
#include <cmath>
#include <random>

namespace misstep::kernels::testing {

Floats noise(std::size_t count, double bound, std::uint64_t seed) {
  std::mt19937_64 random(seed);
  Floats values(count);
  for (float& value : values) value = static_cast<float>((static_cast<double>(random() >> 11) * 0x1p-52 - 1) * bound);
  return values;
}

std::size_t any_between(std::size_t low, std::size_t high) {
  return *rc::gen::resize(rc::kNominalSize, rc::gen::inRange(low, high));
}

std::size_t any_length() {
  const auto near =
      *rc::gen::weightedElement<std::size_t>({{6, 0}, {2, 32}, {2, 64}, {4, 1024}, {2, 4096}, {1, 65536}});
  if (near == 0) return any_between(0, *rc::gen::element<std::size_t>(2, 100, 10'000));
  return near + any_between(0, 5) - 2;
}

std::size_t any_misalignment() { return *rc::gen::element(false, true) ? any_between(1, 16) : 0; }

Floats any_noise(std::size_t count, double bound) { return noise(count, bound, any_between(0, 1'000'000)); }

Floats any_finite_values(std::size_t count) {
  Floats values = any_noise(count, *rc::gen::element(1.0, 1e-3, 1e-44, 1e-39, 1e-22, 1e-16, 1e18, 1e20, 3e38));
  if (values.empty()) return values;
  if (*rc::gen::element(false, false, true)) {
    const std::size_t end = any_between(0, count + 1);
    for (std::size_t index = any_between(0, end + 1); index < end; ++index) values[index] = 0;
  }
  for (auto outliers = *rc::gen::element(0, 0, 1, 3); outliers > 0; --outliers) {
    const std::size_t index = any_between(0, count);
    values[index] = *rc::gen::element(-0.0F, FLT_TRUE_MIN, 4096.0F, 1e20F, -FLT_MAX);
  }
  return values;
}

void maybe_poison(Floats& values) {
  if (values.empty()) return;
  for (auto poisoned = *rc::gen::element(0, 0, 0, 1, 4); poisoned > 0; --poisoned) {
    const std::size_t index = any_between(0, values.size());
    values[index] = *rc::gen::element(kNaN, kInf, -kInf);
  }
}

at::Tensor to_tensor(const Floats& values) {
  at::Tensor tensor = at::empty({static_cast<std::int64_t>(values.size())}, at::kFloat);
  std::ranges::copy(values, tensor.data_ptr<float>());
  return tensor;
}

Floats to_floats(const at::Tensor& tensor) {
  const float* data = tensor.const_data_ptr<float>();
  return {data, data + tensor.numel()};
}

bool is_close(double actual, double expected, double tolerance) {
  if (std::isnan(expected)) return std::isnan(actual);
  if (std::isinf(expected)) return actual == expected;
  return std::isfinite(actual) && std::abs(actual - expected) <= tolerance;
}

bool identical(const Floats& actual, const Floats& expected) {
  return std::ranges::equal(actual, expected, [](float left, float right) {
    return std::bit_cast<std::uint32_t>(left) == std::bit_cast<std::uint32_t>(right) ||
           (std::isnan(left) && std::isnan(right));
  });
}

bool identical(const State& actual, const State& expected) {
  return identical(actual.weights, expected.weights) && identical(actual.gradients, expected.gradients) &&
         identical(actual.first_moment, expected.first_moment) &&
         identical(actual.second_moment, expected.second_moment) && identical(actual.ema, expected.ema);
}

}  // namespace misstep::kernels::testing

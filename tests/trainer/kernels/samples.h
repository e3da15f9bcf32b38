#pragma once

// Inputs for the kernels. The `any_` functions draw from RapidCheck, so they work only inside a property.

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <limits>

#include "tests/trainer/kernels/runner.h"

namespace misstep::kernels::testing {

inline constexpr float kInf = std::numeric_limits<float>::infinity();
inline constexpr float kNaN = std::numeric_limits<float>::quiet_NaN();

/// Uniform between `-bound` and `bound`.
Floats noise(std::size_t count, double bound, std::uint64_t seed);

/// From `low` up to but not including `high`, at every size of test.
std::size_t any_between(std::size_t low, std::size_t high);

/// Often empty, tiny, or next to the size of a vector, a tile or a thread's block.
std::size_t any_length();

/// Zero half of the time.
std::size_t any_misalignment();

Floats any_noise(std::size_t count, double bound);

/// Noise at a magnitude from denormal to nearly the largest float, with a few outliers and perhaps a run of zeros.
Floats any_finite_values(std::size_t count);

/// Sometimes overwrites a few elements with NaN or an infinity.
void maybe_poison(Floats& values);

at::Tensor to_tensor(const Floats& values);
Floats to_floats(const at::Tensor& tensor);

/// Within `tolerance`, or both NaN, or the same infinity.
bool is_close(double actual, double expected, double tolerance);

/// Bit for bit, except that any NaN matches any other: processors differ in the payload that they keep.
bool identical(const Floats& actual, const Floats& expected);
bool identical(const State& actual, const State& expected);

}  // namespace misstep::kernels::testing

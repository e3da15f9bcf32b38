#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <string>
#include <vector>

namespace misstep {

/// Bits for the kinds of non-finite value.
enum NonFiniteKinds : unsigned { kHasNan = 1, kHasPlusInfinity = 2, kHasMinusInfinity = 4 };

unsigned nonfinite_kinds(double value);
/// 0 also for a tensor that is undefined or holds no real numbers.
unsigned nonfinite_kinds(const at::Tensor& tensor);

struct ValueRange {
  std::string dtype;
  std::vector<std::int64_t> shape;
  // Of the finite elements. NaN if there is none.
  double min = 0;
  double max = 0;
  std::int64_t nan = 0;
  std::int64_t inf = 0;
};

/// Whether `range_of` can describe it.
bool holds_plain_numbers(const at::Tensor& tensor);
ValueRange range_of(const at::Tensor& tensor);

}  // namespace misstep

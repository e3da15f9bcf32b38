#include "trainer/diagnose/value_range.h"

#include <algorithm>
#include <cmath>
#include <span>

namespace misstep {
namespace {

std::string python_name_of(at::ScalarType type) {
  switch (type) {
    case at::kHalf:
      return "float16";
    case at::kFloat:
      return "float32";
    case at::kDouble:
      return "float64";
    case at::kInt:
      return "int32";
    case at::kLong:
      return "int64";
    default:
      std::string name = c10::toString(type);
      std::ranges::transform(name, name.begin(), [](unsigned char c) { return static_cast<char>(std::tolower(c)); });
      return name;
  }
}

}  // namespace

bool holds_plain_numbers(const at::Tensor& tensor) {
  return tensor.defined() && tensor.layout() == at::kStrided && !tensor.is_nested() && !tensor.is_complex() &&
         !tensor.is_quantized() && !tensor.is_meta() && !c10::isFloat8Type(tensor.scalar_type());
}

unsigned nonfinite_kinds(double value) {
  if (std::isfinite(value)) return 0;
  return std::isnan(value) ? kHasNan : value > 0 ? kHasPlusInfinity : kHasMinusInfinity;
}

unsigned nonfinite_kinds(const at::Tensor& tensor) {
  if (!holds_plain_numbers(tensor) || !tensor.is_floating_point() || tensor.numel() == 0) return 0;
  const at::Tensor values = tensor.variable_data();
  // A finite sum is the quick proof. Large finite values can spoil it too, so the rest needs a closer look.
  if (std::isfinite(values.sum().item<double>())) return 0;
  const auto kind_if = [](const at::Tensor& found, unsigned kind) { return found.any().item<bool>() ? kind : 0; };
  return kind_if(values.isnan(), kHasNan) | kind_if(values.isposinf(), kHasPlusInfinity) |
         kind_if(values.isneginf(), kHasMinusInfinity);
}

ValueRange range_of(const at::Tensor& tensor) {
  ValueRange range{python_name_of(tensor.scalar_type()), tensor.sizes().vec(), std::nan(""), std::nan("")};
  const at::Tensor host = tensor.variable_data().cpu().to(at::kDouble).contiguous();
  for (const double value : std::span(host.const_data_ptr<double>(), host.numel())) {
    if (std::isfinite(value)) {
      range.min = std::fmin(range.min, value);
      range.max = std::fmax(range.max, value);
    } else {
      ++(std::isnan(value) ? range.nan : range.inf);
    }
  }
  return range;
}

}  // namespace misstep

#pragma once

// JSON has no NaN and no infinity, so those are strings. The JSON library is left to the files that use it, because
// a program that uses the trainer need not have it.

#include <cmath>
#include <string>

namespace misstep {

template <typename Json>
Json number_as(double value) {
  if (std::isfinite(value)) return value;
  return std::isnan(value) ? "nan" : value > 0 ? "inf" : "-inf";
}

template <typename Json>
double number_from_json(const Json& value) {
  return value.is_string() ? std::stod(value.template get<std::string>()) : value.template get<double>();
}

}  // namespace misstep

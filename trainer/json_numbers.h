#pragma once

#include <cmath>
#include <nlohmann/json.hpp>
#include <string>

namespace misstep {

/// JSON has no NaN and no infinity, so those are strings.
inline nlohmann::json number_to_json(double value) {
  if (std::isfinite(value)) return value;
  return std::isnan(value) ? "nan" : value > 0 ? "inf" : "-inf";
}

inline double number_from_json(const nlohmann::json& value) {
  return value.is_string() ? std::stod(value.get<std::string>()) : value.get<double>();
}

}  // namespace misstep

#pragma once

#include <cstddef>
#include <optional>
#include <string_view>
#include <type_traits>

namespace misstep {

/// Specialised for each enum that appears in a file: its names, in the order of its values.
template <typename Enum>
inline constexpr auto kNames = nullptr;

template <typename Enum>
concept NamedEnum = std::is_enum_v<Enum> && !std::is_null_pointer_v<decltype(kNames<Enum>)>;

template <NamedEnum Enum>
constexpr std::string_view name_of(Enum value) {
  return kNames<Enum>[static_cast<std::size_t>(value)];
}

template <NamedEnum Enum>
constexpr std::optional<Enum> from_name(std::string_view name) {
  for (std::size_t i = 0; i < kNames<Enum>.size(); ++i) {
    if (kNames<Enum>[i] == name) return static_cast<Enum>(i);
  }
  return std::nullopt;
}

}  // namespace misstep

#pragma once

#include <algorithm>
#include <ostream>
#include <string>
#include <string_view>
#include <vector>

#include "harness/checker/result.h"

namespace misstep {

template <NamedEnum Enum>
std::ostream& operator<<(std::ostream& stream, Enum value) {
  return stream << name_of(value);
}

namespace testing {

inline Verdict verdict(const Result& result, std::string_view property) {
  return std::ranges::find(result.properties, property, &PropertyResult::name)->verdict;
}

/// Each finding as "property at batch N".
inline std::vector<std::string> violations(const Result& result) {
  std::vector<std::string> found;
  found.reserve(result.findings.size());
  for (const Finding& finding : result.findings) {
    found.push_back(finding.property + " at batch " + std::to_string(finding.where.batch.value_or(-1)));
  }
  return found;
}

inline std::vector<WindowRow> windows_of(const Result& result) {
  std::vector<WindowRow> windows;
  result.windows.for_each([&](const WindowRow& window) { windows.push_back(window); });
  return windows;
}

inline std::string messages(const Result& result) {
  std::string text = result.reason + "\n";
  for (const Finding& finding : result.findings) text += finding.property + ": " + finding.message + "\n";
  for (const std::string& problem : result.problems) text += problem + "\n";
  return text;
}

}  // namespace testing
}  // namespace misstep

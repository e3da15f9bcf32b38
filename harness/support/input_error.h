#pragma once

#include <stdexcept>
#include <string>

namespace misstep {

/// Where a piece of input was written.
struct Place {
  std::string source;  ///< A file, or a command-line option as it was typed.
  int line = 0;        ///< From 1; 0 if the source has no lines.
  int column = 0;

  [[nodiscard]] std::string text() const {
    return source + (line > 0 ? ":" + std::to_string(line) : "") + (column > 0 ? ":" + std::to_string(column) : "");
  }
};

/// The user's mistake, as opposed to a bug. It ends a command with exit code 2.
class InputError : public std::runtime_error {
 public:
  InputError(const Place& place, const std::string& cause, const std::string& hint = "")
      : std::runtime_error(place.text() + ": " + cause + (hint.empty() ? "" : "\n  " + hint)) {}
};

}  // namespace misstep

#pragma once

// Rows and cells of delimited text. What they mean is for table_layout.h and table.cpp to say.

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "harness/support/input_error.h"

namespace misstep::csv {

struct Cell {
  std::string_view text;  ///< Without its quotes and the spaces around it.
  int line = 0;
  int column = 0;
};

struct Row {
  std::vector<Cell> cells;
  std::size_t width = 0;  ///< Up to the last cell that is not empty. At least 1.

  [[nodiscard]] int line() const { return cells.front().line; }
  [[nodiscard]] const Cell& last() const { return cells[width - 1]; }
};

class Reader {
 public:
  /// With a space as the separator, a run of spaces and tabs is one separator.
  /// Unless `hash_comments`, a row that starts with # is read as any other.
  Reader(std::string_view text, char separator, std::string source, bool hash_comments = true);

  /// Passes over blank rows and comments. Throws InputError at a quote that is never closed.
  bool next(Row& row);

 private:
  [[nodiscard]] bool at_comment() const;
  [[nodiscard]] bool at_end_of_line() const;
  [[nodiscard]] bool at_separator() const;
  void skip_spaces();
  void advance();
  Cell take_cell();

  std::string_view text_;
  char separator_;
  std::string source_;
  bool hash_comments_;
  std::size_t offset_ = 0;
  std::size_t line_start_ = 0;
  int line_ = 1;
};

struct Number {
  enum class Mark { none, point, comma, comma_or_thousands };
  double value = 0;  ///< With a comma taken to mark decimals.
  Mark mark = Mark::none;
};

std::optional<Number> number_in(std::string_view text);

/// Whether it is a whole number in which `mark` could separate thousands, as in 1.250 or 12,000,000.
bool is_grouped(std::string_view text, char mark);

}  // namespace misstep::csv

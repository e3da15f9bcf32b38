#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <cfloat>
#include <cmath>
#include <map>
#include <optional>
#include <utility>

#include "harness/scenario/csv.h"
#include "harness/scenario/data_file.h"
#include "harness/scenario/table_doubts.h"
#include "harness/scenario/table_layout.h"
#include "harness/support/text.h"

namespace misstep {
namespace {

using csv::Cell;

constexpr std::size_t kMostClasses = 100000;

[[noreturn]] void refuse_cell(const std::string& source, const Cell& cell, const std::string& cause,
                              const std::string& hint = "") {
  throw InputError({source, cell.line, cell.column}, cause, hint);
}

std::string hint_for_number(std::string_view text) {
  const auto is_digit = [](char c) { return c >= '0' && c <= '9'; };
  if (const auto number = parse_number(text)) return std::isfinite(*number) ? "it is too large for a float32" : "";
  if (text.find_first_of(";\t") != std::string_view::npos) return "the rows must all have the same separator";
  if (std::ranges::none_of(text, is_digit))
    return "only the label may hold anything else: the last column, or the one that workload.label names";
  return "write it like -1234.5, with no unit or brackets, and with no thousands separator unless workload.decimal is "
         "set";
}

/// One spelling for labels that a reader would take to be the same.
std::string look_of(std::string_view label) {
  // The letters from U+00E0 as a letter and a combining accent from U+0300, which is how macOS stores them.
  constexpr std::string_view kLetters = "aaaaaa ceeeeiiii nooooo  uuuuy y";
  constexpr std::array<char, 32> kAccents{0, 1, 2, 3, 8, 10, 0, 39, 0, 1, 2, 8, 0, 1, 2, 8,
                                          0, 3, 0, 1, 2, 3,  8, 0,  0, 0, 1, 2, 8, 1, 0, 8};
  std::string look;
  for (std::size_t i = 0; i < label.size(); ++i) {
    const auto byte = [&](std::size_t ahead) { return i + ahead < label.size() ? label[i + ahead] & 0xff : 0; };
    const int wide = byte(0) == 0xef ? ((byte(1) & 0x3f) << 6 | (byte(2) & 0x3f)) - 0xee0 : 0;
    if (const int letter = byte(1) & 0x1f; byte(0) == 0xc3 && kLetters[letter] != ' ') {
      look += {kLetters[letter], '\xcc', static_cast<char>(0x80 + kAccents[letter])};
      i += 1;
    } else if (wide > ' ' && wide <= '~') {
      // East Asian keyboards type ASCII at full width, from U+FF01.
      look += static_cast<char>(wide);
      i += 2;
    } else {
      look += label[i];
    }
  }
  if (look.ends_with('.')) look.pop_back();
  return folded(look);
}

/// Reads features, and holds the file to one way of writing decimals.
class Features {
 public:
  Features(std::string source, std::optional<DecimalMark> decimal) : source_(std::move(source)), decimal_(decimal) {}

  double read(const Cell& cell) {
    if (cell.text.empty()) refuse_cell(source_, cell, "this cell is empty", "fill it in, or delete its row");
    const auto number = decimal_ ? as_declared(cell) : csv::number_in(cell.text);
    if (!number || !(std::abs(number->value) <= FLT_MAX)) {
      refuse_cell(source_, cell, in_quotes(cell.text) + " is not a finite number", hint_for_number(cell.text));
    }
    if (decimal_ || number->mark == Mark::none) return number->value;
    std::optional<Cell>& alike = number->mark == Mark::point ? with_point_ : with_comma_;
    const std::optional<Cell>& unlike = number->mark == Mark::point ? with_comma_ : with_point_;
    if (unlike) {
      refuse_cell(source_, cell,
                  fmt::format("{} and {} on line {} mix points and commas", in_quotes(cell.text),
                              in_quotes(unlike->text), unlike->line),
                  "mark decimals in one way, and write no thousands separator");
    }
    if (!alike) alike = cell;
    commas_mark_decimals_ = commas_mark_decimals_ || number->mark == Mark::comma;
    return number->value;
  }

  void finish() const {
    if (!with_comma_ || commas_mark_decimals_) return;
    refuse_cell(source_, *with_comma_,
                fmt::format("the comma in {} may mark decimals or thousands", in_quotes(with_comma_->text)),
                R"(set workload.decimal to "comma" if it marks decimals, and to "point" if thousands)");
  }

 private:
  using Mark = csv::Number::Mark;

  [[nodiscard]] std::optional<csv::Number> as_declared(const Cell& cell) const {
    const auto [decimals, thousands] = decimal_ == DecimalMark::point ? std::pair('.', ',') : std::pair(',', '.');
    std::string text(cell.text);
    if (text.find(thousands) != std::string::npos &&
        !csv::is_grouped(cell.text.substr(0, text.find(decimals)), thousands)) {
      refuse_cell(source_, cell,
                  fmt::format("{} does not go with a workload.decimal of \"{}\"", in_quotes(text), name_of(*decimal_)));
    }
    std::erase(text, thousands);
    return csv::number_in(text);
  }

  std::string source_;
  std::optional<DecimalMark> decimal_;
  std::optional<Cell> with_point_;
  std::optional<Cell> with_comma_;
  bool commas_mark_decimals_ = false;
};

/// Numbers the classes, and refuses a label that is more likely a slip than a class.
class Classes {
 public:
  explicit Classes(std::string source) : source_(std::move(source)) {}

  std::int64_t read(const Cell& cell) {
    if (cell.text.empty()) refuse_cell(source_, cell, "this row has no label");
    const auto number = csv::number_in(cell.text);
    const bool is_numeric = number && std::isfinite(number->value);
    if (!is_numeric && words_++ == 0) first_word_ = cell;
    ++rows_;
    // 3 and 3.0 are one class.
    const std::string name = is_numeric ? fmt::format("{}", number->value + 0.0) : std::string(cell.text);
    const auto [entry, is_new] = numbers_.emplace(name, count());
    if (is_new) firsts_.push_back(cell);
    if (is_new && !is_numeric) check_spelling(cell);
    if (numbers_.size() > kMostClasses) {
      throw InputError({source_}, fmt::format("its label's column has more than {} different labels", kMostClasses));
    }
    return entry->second;
  }

  void finish() const {
    if (words_ != 1 || rows_ < kRowsThatShowAPattern) return;
    refuse_cell(source_, first_word_, in_quotes(first_word_.text) + " is the only label that is not a number",
                "if this row is no data, delete it, or set workload.header or workload.footer; if it is, give its "
                "class a number");
  }

  [[nodiscard]] std::int64_t count() const { return std::ssize(numbers_); }
  [[nodiscard]] const std::vector<Cell>& firsts() const { return firsts_; }

 private:
  static constexpr std::int64_t kRowsThatShowAPattern = 10;

  void check_spelling(const Cell& cell) {
    // In a set of characters, a and A are two classes.
    const auto starts_character = [](char c) { return (c & 0xc0) != 0x80; };
    if (std::ranges::count_if(cell.text, starts_character) == 1) return;
    const auto [entry, is_new] = spellings_.emplace(look_of(cell.text), cell);
    if (is_new) return;
    refuse_cell(source_, cell,
                fmt::format("the label {} differs from {} on line {} only in letter case, a full stop or encoding",
                            in_quotes(cell.text), in_quotes(entry->second.text), entry->second.line),
                "spell them alike if they are one class, and rename one if they are two");
  }

  std::string source_;
  std::map<std::string, std::int64_t> numbers_;
  std::map<std::string, Cell> spellings_;
  std::vector<Cell> firsts_;
  std::int64_t rows_ = 0;
  std::int64_t words_ = 0;
  Cell first_word_;
};

}  // namespace

Table parse_table(std::string_view text, const std::string& source, const TableFormat& format) {
  const csv::Layout layout = csv::find_layout(text, source, format);
  const std::size_t first_feature = layout.has_index ? 1 : 0;
  Table table{.columns = static_cast<std::int64_t>(layout.width - 1 - first_feature)};
  Features features(source, format.decimal);
  Classes classes(source);
  csv::Reader reader(text, layout.separator, source, format.comments.value_or(true));
  // It is as many rows ahead as the footer has, and so ends where the data does.
  csv::Reader scout = reader;
  csv::Row ahead;
  for (std::int64_t left = format.footer.value_or(0); left > 0 && scout.next(ahead);) --left;
  for (csv::Row row; (format.footer.value_or(0) == 0 || scout.next(ahead)) && reader.next(row);) {
    if (row.line() < layout.first_line) continue;
    if (row.width > layout.width || row.cells.size() < layout.width) {
      throw InputError({source, row.line()},
                       fmt::format("this row has {} and the first has {}",
                                   counted(static_cast<std::int64_t>(row.width), "column"), layout.width));
    }
    for (std::size_t i = first_feature; i < layout.width; ++i) {
      if (i != layout.label) table.features.push_back(features.read(row.cells[i]));
    }
    table.labels.push_back(classes.read(row.cells[layout.label]));
  }
  if (table.labels.empty()) throw InputError({source}, "workload.footer leaves it no rows of data");
  features.finish();
  classes.finish();
  table.classes = classes.count();
  csv::refuse_if_ambiguous({text, source, format, layout, table, classes.firsts()});
  return table;
}

}  // namespace misstep

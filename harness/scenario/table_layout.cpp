#include "harness/scenario/table_layout.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <optional>
#include <set>
#include <span>
#include <utility>
#include <vector>

#include "harness/scenario/csv.h"
#include "harness/support/text.h"

namespace misstep::csv {
namespace {

constexpr std::size_t kSampleRows = 200;
constexpr std::size_t kSampleCells = 2000000;

using Rows = std::span<const Row>;

bool is_number(const Cell& cell) { return number_in(cell.text).has_value(); }

bool is_missing(const Cell& cell) {
  const std::string text = folded(cell.text);
  return text.empty() || text.starts_with('#') || text == "n/a" || text == "na" || text == "null" || text == "?";
}

std::span<const Cell> features_of(const Row& row) { return {row.cells.data(), row.width - 1}; }

bool is_clean_data(const Row& row) { return row.width >= 2 && std::ranges::all_of(features_of(row), is_number); }

bool names_the_label(const Cell& cell) {
  const std::string name = folded(cell.text);
  return name == "label" || name == "labels" || name == "target";
}

/// A class may also be a feature, such as a passenger's.
bool may_name_the_label(const Cell& cell) { return names_the_label(cell) || folded(cell.text) == "class"; }

std::vector<Row> first_rows(std::string_view text, char separator, const std::string& source, int from_line = 0,
                            bool hash_comments = true) {
  std::vector<Row> rows;
  Reader reader(text, separator, source, hash_comments);
  std::size_t cells = 0;
  for (Row row; rows.size() < kSampleRows && cells < kSampleCells && reader.next(row);) {
    if (row.line() < from_line) continue;
    rows.push_back(row);
    cells += row.cells.size();
  }
  return rows;
}

/// The one that makes the most rows of numbers. `1,5;a` does so both ways, and then the comma marks decimals.
char find_separator(std::string_view text, const std::string& source) {
  constexpr std::string_view kSeparators = ";\t,| ";
  if (text.starts_with("sep=") && text.size() > 4 && kSeparators.find(text[4]) != std::string_view::npos)
    return text[4];
  char best = ',';
  std::pair<std::size_t, std::size_t> best_score;
  for (const char separator : kSeparators) {
    if (text.find(separator) == std::string_view::npos) continue;
    std::pair<std::size_t, std::size_t> score;
    try {
      for (const Row& row : first_rows(text, separator, source)) {
        score.first += is_clean_data(row) ? 1 : 0;
        score.second += std::ranges::count_if(features_of(row), is_number);
      }
    } catch (const InputError&) {
      // The quotes make no sense with this separator. If they do with none, reading with the comma will say so.
      continue;
    }
    if (score > best_score) best = separator;
    best_score = std::max(score, best_score);
  }
  return best;
}

bool label_recurs(const Row& row, Rows below) {
  return std::ranges::any_of(below, [&](const Row& other) { return other.last().text == row.last().text; });
}

/// A header whose names are numbers: years or wavelengths, or the 0, 1, 2 that pandas writes for want of names.
bool is_numbered_header(const Row& row, Rows below) {
  const std::size_t start = row.cells[0].text.empty() ? 1 : 0;
  std::size_t counted_up = start;
  while (counted_up < row.width && row.cells[counted_up].text == std::to_string(counted_up - start)) ++counted_up;
  if (counted_up == row.width && row.width >= 4) return true;
  const bool is_named = may_name_the_label(row.last());
  const bool counts_up_to_a_name = counted_up >= 3 && counted_up + 1 == row.width && !is_number(row.last());
  return (is_named || counts_up_to_a_name) && !label_recurs(row, below);
}

std::size_t first_row_of_data(Rows rows) {
  std::size_t clean = 0;
  while (clean < rows.size() && !is_clean_data(rows[clean])) ++clean;
  const bool below_header = clean > 0 && clean < rows.size() && rows[clean - 1].width == rows[clean].width;
  if (clean < rows.size() && !below_header && is_numbered_header(rows[clean], rows.subspan(clean + 1))) {
    return clean + 1;
  }
  const std::size_t width = rows[std::min(clean, rows.size() - 1)].width;
  for (std::size_t i = 0; i < clean; ++i) {
    const Row& row = rows[i];
    const Rows below = rows.subspan(i + 1);
    if (row.width == width && is_numbered_header(row, below)) continue;
    if (row.width >= width && std::ranges::any_of(features_of(row), is_number)) return i;
    if (row.width != width) continue;
    const bool has_label = label_recurs(row, rows.subspan(clean)) || (width != 2 && is_number(row.last()));
    const bool is_second = i > 0 && rows[i - 1].width == width;
    if (has_label && (is_second || std::ranges::all_of(features_of(row), is_missing))) return i;
    // With no row of numbers at all, the second full row is the best place to say what is wrong.
    if (clean == rows.size() && is_second) return i;
  }
  return clean;
}

bool has_index_column(Rows above, Rows data, std::size_t width) {
  const auto is_header = [&](const Row& row) { return row.width == width; };
  const auto names_it = [&](const Row& row) {
    return is_header(row) && !row.cells[0].text.empty() && row.cells[0].text != "Unnamed: 0";
  };
  if (width < 3 || std::ranges::none_of(above, is_header) || std::ranges::any_of(above, names_it)) return false;
  std::set<double> seen;
  return std::ranges::all_of(data, [&](const Row& row) {
    const auto number = parse_number(row.cells[0].text);
    return number && *number == std::floor(*number) && seen.insert(*number).second;
  });
}

void check_header(const Row& header, std::size_t width, const std::string& source) {
  if (header.width != width) return;
  const auto features = features_of(header);
  const auto label = std::ranges::find_if(features, names_the_label);
  if (label == features.end() || may_name_the_label(header.last())) return;
  throw InputError(
      {source, label->line, label->column},
      fmt::format("the column {} is not the last, and the last is read as the label", in_quotes(label->text)),
      fmt::format("set workload.label to that name or, if {} is the label, to this one",
                  in_quotes(header.last().text)));
}

std::vector<std::string> names_in_row(const Row& header) {
  std::vector<std::string> names;
  for (const Cell& cell : std::span(header.cells).first(header.width)) names.emplace_back(cell.text);
  if (names[0].starts_with('#')) names[0] = trim(names[0].substr(1));
  return names;
}

std::optional<std::size_t> column_named(const std::vector<std::string>& names, const std::string& label) {
  const auto exact = std::ranges::find(names, label);
  const auto found = exact != names.end() ? exact : std::ranges::find(names, folded(label), folded);
  return found != names.end() ? std::optional<std::size_t>(found - names.begin()) : std::nullopt;
}

std::size_t label_column(const std::vector<std::string>& names, std::size_t width, const std::string& label,
                         const std::string& source) {
  const auto named = column_named(names, label);
  if (named && std::ranges::count(names, names[*named]) > 1)
    throw InputError({source}, "several columns are named " + in_quotes(label), "give workload.label a number, from 1");
  if (named) return *named;
  const double number = parse_number(label).value_or(0);
  if (number >= 1 && number <= static_cast<double>(width) && number == std::floor(number))
    return static_cast<std::size_t>(number) - 1;
  throw InputError({source}, fmt::format("workload.label is {}, and it has no such column", in_quotes(label)),
                   names.empty()
                       ? fmt::format("no header was found: give a number from 1 to {}, or set workload.header", width)
                       : suggest(label, names));
}

/// The row that workload.header names, or else the first with the label's name in it.
std::optional<Row> named_header(std::string_view text, char separator, const std::string& source,
                                const TableFormat& format) {
  const auto line = static_cast<int>(format.header.value_or(0));
  const bool by_name = !format.header && format.label && !parse_number(*format.label);
  if (line == 0 && !by_name) return std::nullopt;
  for (const Row& row : first_rows(text, separator, source, line, /*hash_comments=*/false)) {
    if (by_name ? row.width > 1 && column_named(names_in_row(row), *format.label) : row.line() == line) return row;
  }
  if (by_name) return std::nullopt;
  throw InputError({source, line}, "workload.header names this line, and it holds no row");
}

/// Moves each row's label to its end, where the rules above look for it.
void put_label_last(std::vector<Row>& rows, std::size_t column) {
  for (Row& row : rows) {
    const auto label = row.cells.begin() + static_cast<std::ptrdiff_t>(column);
    if (column + 1 < row.width)
      std::rotate(label, label + 1, row.cells.begin() + static_cast<std::ptrdiff_t>(row.width));
  }
}

}  // namespace

Layout find_layout(std::string_view text, const std::string& source, const TableFormat& format) {
  const char separator = find_separator(text, source);
  const std::optional<Row> given = named_header(text, separator, source, format);
  std::vector<Row> sample =
      first_rows(text, separator, source, given ? given->line() + 1 : 0, format.comments.value_or(true));
  std::size_t first = 0;
  if (given) {
    sample.insert(sample.begin(), *given);
    first = 1;
  } else if (!sample.empty() && !format.header) {
    std::vector<Row> arranged = sample;
    const double number = parse_number(format.label.value_or("")).value_or(0);
    if (number >= 1 && number <= kSampleCells) put_label_last(arranged, static_cast<std::size_t>(number) - 1);
    first = first_row_of_data(arranged);
  }
  if (first == sample.size()) throw InputError({source}, "it has no rows of data");
  const Rows above = Rows(sample).first(first);
  const Rows data = Rows(sample).subspan(first);
  std::size_t width = data.front().width;

  // A title is narrower than the table. A header that is wider, or short of one name, does not fit its data.
  if (!above.empty() && std::ranges::count(above, width, &Row::width) == 0) {
    const Row& header = above.back();
    if (header.width > width && header.width <= data.front().cells.size()) {
      width = header.width;
    } else if (header.line() + 1 == data.front().line() && header.width > 1 && header.width + 1 >= width) {
      throw InputError({source, data.front().line()},
                       fmt::format("this row has {} and the header above it has {}",
                                   counted(static_cast<std::int64_t>(width), "column"), header.width));
    }
  }
  if (width < 2) {
    throw InputError({source, data.front().line()}, "this row has one column",
                     "a row is numbers and then a label, separated by commas");
  }
  Layout layout{separator, data.front().line(), width, has_index_column(above, data, width), width - 1};
  for (const Row& header : above) {
    if (!format.label) check_header(header, width, source);
    if (header.width == width && layout.names.empty()) layout.names = names_in_row(header);
  }
  if (format.label) layout.label = label_column(layout.names, width, *format.label, source);
  layout.has_index = layout.has_index && layout.label > 0;
  return layout;
}

}  // namespace misstep::csv

#include "harness/scenario/table_doubts.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <set>
#include <span>

#include "harness/support/text.h"

namespace misstep::csv {
namespace {

/// Fewer rows show no pattern from which one of them could stand out.
constexpr std::int64_t kLeastRows = 6;
/// A sum, a mean, a deviation and a count.
constexpr std::int64_t kMostFooterRows = 4;
/// A total is often shown with fewer digits than its parts.
constexpr double kTotalTolerance = 5e-3;
constexpr std::array kWordsForTotal{"total", "totals", "subtotal", "grand total", "sum",    "mean",  "average",
                                    "summe", "gesamt", "ergebnis", "totale",      "totaal", "somme", "suma"};
constexpr std::array kNamesOfLabels{"class", "label", "labels", "target", "category", "y"};

bool is_one_of(std::string_view text, std::span<const char* const> words) {
  return std::ranges::count(words, folded(text.substr(0, text.find(':')))) > 0;
}

Place place_of(const Reading& reading, const Cell& cell) { return {reading.source, cell.line, cell.column}; }

/// Where a feature stands in its row.
std::size_t column_of(const Layout& layout, std::int64_t feature) {
  const std::size_t column = feature + (layout.has_index ? 1 : 0);
  return column + (column >= layout.label ? 1 : 0);
}

double feature_at(const Table& table, std::int64_t row, std::int64_t feature) {
  return table.features[(row * table.columns) + feature];
}

std::vector<std::int64_t> class_sizes(const Table& table) {
  std::vector<std::int64_t> sizes(table.classes);
  for (const std::int64_t label : table.labels) ++sizes[label];
  return sizes;
}

/// Spreadsheets have a word that starts with # for each of their errors, in each language.
void check_comments(const Reading& reading) {
  const Layout& layout = reading.layout;
  Reader reader(reading.text, layout.separator, reading.source, /*hash_comments=*/false);
  const auto next = [&](Row& row) {
    try {
      return reader.next(row);
    } catch (const InputError&) {
      return false;  // A comment's quotes need not match.
    }
  };
  for (Row row; next(row);) {
    const std::string_view first = row.cells[0].text;
    if (!first.starts_with('#') || row.width != layout.width || first.size() < 2 || first[1] == ' ' ||
        number_in(first.substr(1)))
      continue;
    bool is_like_data = layout.label == 0 ||
                        std::ranges::count(reading.classes, row.cells[layout.label].text, &Cell::text) > 0 ||
                        layout.width > 2;
    for (std::size_t i = 1; i < row.width; ++i)
      is_like_data = is_like_data && (i == layout.label || number_in(row.cells[i].text));
    if (!is_like_data) continue;
    throw InputError(place_of(reading, row.cells[0]),
                     fmt::format("this row may be a comment, or data with {} in it, as a spreadsheet writes an error",
                                 in_quotes(first)),
                     "mend the cell, or set workload.comments to true if such rows are comments, and to false if not");
  }
}

void check_first_row(const Reading& reading, const std::vector<std::int64_t>& sizes) {
  const Table& table = reading.table;
  bool counts_up = table.columns > 1 && parse_number(reading.classes[0].text) == static_cast<double>(table.columns);
  for (std::int64_t i = 0; i < table.columns; ++i)
    counts_up = counts_up && feature_at(table, 0, i) == static_cast<double>(i);
  const bool stands_alone = sizes[0] == 1 && std::ranges::count(sizes, 1) == 1;
  if (!counts_up && !stands_alone) return;
  const int line = reading.layout.first_line;
  throw InputError({reading.source, line},
                   counts_up ? "this row may be data, or the header that pandas writes for columns without names"
                             : fmt::format("this row may be a header of numbers, since no other has the label {}",
                                           in_quotes(reading.classes[0].text)),
                   fmt::format("set workload.header to {} if it is the header, and to 0 if there is none", line));
}

/// Whether each of its features is the sum, or the mean, of those in the rows before `end`.
bool sums_up(const Table& table, std::int64_t row, std::int64_t end) {
  bool has_figure = false;
  for (std::int64_t feature = 0; feature < table.columns; ++feature) {
    double sum = 0;
    for (std::int64_t other = 0; other < end; ++other) sum += other != row ? feature_at(table, other, feature) : 0;
    const double value = feature_at(table, row, feature);
    const auto is_near = [&](double figure) { return std::abs(value - figure) <= kTotalTolerance * std::abs(figure); };
    if (!is_near(sum) && !is_near(sum / static_cast<double>(end - (row < end ? 1 : 0)))) return false;
    has_figure = has_figure || value != 0;
  }
  return has_figure;
}

void check_totals(const Reading& reading, const std::vector<std::int64_t>& sizes) {
  const Table& table = reading.table;
  const std::int64_t rows = std::ssize(table.labels);
  const auto refuse = [&](std::int64_t row, std::int64_t footer) {
    const Cell& label = reading.classes[table.labels[row]];
    throw InputError(
        place_of(reading, label),
        fmt::format("this row may hold the totals of others, and would make {} a class", in_quotes(label.text)),
        fmt::format("{}, or set workload.footer to 0 if it is data",
                    footer > 0 ? fmt::format("set workload.footer to {} to leave it out", footer) : "delete it"));
  };
  for (std::int64_t row = rows - std::min(kMostFooterRows, rows - kLeastRows + 1); row < rows; ++row) {
    if (sizes[table.labels[row]] == 1 && sums_up(table, row, row)) refuse(row, rows - row);
  }
  if (sizes[0] == 1 && sums_up(table, 0, rows)) refuse(0, 0);
  std::vector<bool> is_total;
  is_total.reserve(reading.classes.size());
  for (const Cell& label : reading.classes) is_total.push_back(is_one_of(label.text, kWordsForTotal));
  // Beside other classes of its size, `average` or `total` is a class too.
  for (std::int64_t row = 0; row < rows; ++row) {
    const std::int64_t label = table.labels[row];
    if (is_total[label] && (sizes[label] == 1 || folded(reading.classes[label].text) == "subtotal"))
      refuse(row, row + 1 == rows ? 1 : 0);
  }
}

/// Where semicolons separate cells, the comma usually marks decimals. And 1.250 is no neighbour of a plain 980.
void check_points(const Reading& reading) {
  const Layout& layout = reading.layout;
  struct Column {
    std::optional<Cell> grouped;
    bool ends_in_zero = false;
    bool has_whole = false;
  };
  std::vector<Column> columns(layout.width);
  Reader reader(reading.text, layout.separator, reading.source, reading.format.comments.value_or(true));
  for (Row row; reader.next(row);) {
    for (std::size_t i = 0; row.line() >= layout.first_line && i < std::min(row.width, layout.width); ++i) {
      if (i == layout.label) continue;
      const Cell& cell = row.cells[i];
      const bool has_point = cell.text.find('.') != std::string_view::npos;
      if (has_point && !is_grouped(cell.text, '.')) return;
      if (has_point && !columns[i].grouped) columns[i].grouped = cell;
      columns[i].ends_in_zero |= has_point && cell.text.ends_with('0');
      columns[i].has_whole |= !has_point && cell.text != "0";
    }
  }
  for (const Column& column : columns) {
    if (!column.grouped || !(layout.separator == ';' || (column.has_whole && column.ends_in_zero))) continue;
    throw InputError(place_of(reading, *column.grouped),
                     fmt::format("the point in {} may mark decimals or thousands", in_quotes(column.grouped->text)),
                     R"(set workload.decimal to "point" if it marks decimals, and to "comma" if thousands)");
  }
}

/// The last column is taken for the label, though it may look like a measurement beside one that looks like classes.
void check_label(const Reading& reading) {
  const Table& table = reading.table;
  const Layout& layout = reading.layout;
  const auto is_named = [&](std::size_t column) {
    return !layout.names.empty() && is_one_of(layout.names[column], kNamesOfLabels);
  };
  const auto number_of = [](const Cell& cell) { return number_in(cell.text); };
  if (is_named(layout.label) ||
      !std::ranges::all_of(reading.classes, [&](const Cell& cell) { return number_of(cell).has_value(); }))
    return;
  const std::int64_t rows = std::ssize(table.labels);
  const bool has_fractions =
      std::ranges::any_of(reading.classes, [&](const Cell& cell) { return std::fmod(number_of(cell)->value, 1) != 0; });
  const bool is_unlike_classes = has_fractions || table.classes == 1 || 2 * table.classes > rows;
  for (std::int64_t feature = 0; feature < table.columns; ++feature) {
    const std::size_t column = column_of(layout, feature);
    if (!is_named(column) && !(is_unlike_classes && feature == 0)) continue;
    std::set<double> values;
    for (std::int64_t row = 0; row < rows; ++row) values.insert(feature_at(table, row, feature));
    const bool is_like_classes = values.size() > 1 && 2 * std::ssize(values) <= rows &&
                                 std::ranges::all_of(values, [](double value) { return std::fmod(value, 1) == 0; });
    if (!is_like_classes || (!is_unlike_classes && std::ssize(values) > table.classes)) continue;
    const auto name = [&](std::size_t of) {
      return layout.names.empty() ? std::to_string(of + 1) : in_quotes(layout.names[of]);
    };
    throw InputError(
        {reading.source, layout.first_line},
        fmt::format("the last column is read as the label, and the column {} looks more like one", name(column)),
        fmt::format("set workload.label to {} or to {}", name(column), name(layout.label)));
  }
}

}  // namespace

void refuse_if_ambiguous(const Reading& reading) {
  const TableFormat& format = reading.format;
  if (!format.comments && reading.text.find('#') != std::string_view::npos) check_comments(reading);
  if (!format.decimal) check_points(reading);
  if (std::ssize(reading.table.labels) < kLeastRows) return;
  const std::vector<std::int64_t> sizes = class_sizes(reading.table);
  if (!format.label) check_label(reading);
  if (!format.footer) check_totals(reading, sizes);
  if (!format.header && reading.layout.names.empty()) check_first_row(reading, sizes);
}

}  // namespace misstep::csv

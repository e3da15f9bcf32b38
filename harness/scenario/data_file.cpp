#include "harness/scenario/data_file.h"

#include <fmt/format.h>

#include <algorithm>
#include <cfloat>
#include <charconv>
#include <cmath>
#include <map>
#include <optional>
#include <string_view>

#include "harness/support/text.h"

namespace misstep {
namespace {

constexpr std::uintmax_t kLargestFileBytes = std::uintmax_t{1} << 30;
constexpr std::int64_t kMostClasses = 100000;

/// Cuts the first line off `text`. It may end as on Unix, Windows or an old Mac.
std::string_view take_line(std::string_view& text) {
  const std::string_view line = text.substr(0, text.find_first_of("\r\n"));
  text.remove_prefix(line.size());
  text.remove_prefix(text.starts_with("\r\n") ? 2 : std::min<std::size_t>(1, text.size()));
  return line;
}

struct Cell {
  std::string_view text;
  int column = 0;
};

std::vector<Cell> split_cells(std::string_view line) {
  std::vector<Cell> cells;
  bool quoted = false;
  for (std::size_t start = 0, end = 0; end <= line.size(); ++end) {
    if (end < line.size() && line[end] == '"') quoted = !quoted;
    if (end < line.size() && (quoted || line[end] != ',')) continue;
    std::string_view text = trim(line.substr(start, end - start));
    if (text.size() >= 2 && text.front() == '"' && text.back() == '"') text = trim(text.substr(1, text.size() - 2));
    cells.push_back({text, static_cast<int>(start + 1)});
    start = end + 1;
  }
  return cells;
}

std::optional<double> number_in(std::string_view text) {
  if (text.starts_with('+')) text.remove_prefix(1);
  double number = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), number);
  return error == std::errc() && end == text.data() + text.size() ? std::optional(number) : std::nullopt;
}

/// Names, or the column numbers 0, 1, 2 and so on that pandas writes for want of names.
bool is_header(const std::vector<Cell>& cells) {
  bool has_number = false;
  bool counts_up = cells.size() >= 3;
  for (std::size_t i = 0; i < cells.size(); ++i) {
    has_number = has_number || number_in(cells[i].text);
    counts_up = counts_up && cells[i].text == std::to_string(i);
  }
  return !has_number || counts_up;
}

}  // namespace

Table read_table(const std::filesystem::path& path, const Place& asked_at) {
  const std::string contents = read_text_file(path, asked_at, kLargestFileBytes);
  Table table;
  std::map<std::string, std::int64_t> classes;
  Place place{path.string()};
  for (std::string_view text = contents; !text.empty();) {
    ++place.line;
    std::vector<Cell> cells = split_cells(take_line(text));
    if (std::ranges::all_of(cells, [](const Cell& cell) { return cell.text.empty(); })) continue;
    if (cells.size() < 2) {
      throw InputError(place, "this row has one column", "a row is numbers and then a label, separated by commas");
    }
    const Cell label = cells.back();
    cells.pop_back();
    if (table.columns == 0) {
      table.columns = std::ssize(cells);
      if (is_header(cells)) continue;
    }
    if (std::ssize(cells) != table.columns) {
      throw InputError(
          place, fmt::format("this row has {} columns and the first has {}", cells.size() + 1, table.columns + 1));
    }
    for (const Cell& cell : cells) {
      const auto number = number_in(cell.text);
      if (!number || !(std::abs(*number) <= FLT_MAX)) {
        throw InputError({place.source, place.line, cell.column}, in_quotes(cell.text) + " is not a finite number",
                         "only the last column, the label, may hold anything else");
      }
      table.features.push_back(*number);
    }
    if (label.text.empty()) throw InputError({place.source, place.line, label.column}, "this row has no label");
    // 3 and 3.0 are one class.
    const auto number = number_in(label.text);
    const std::string name = number ? fmt::format("{}", *number) : std::string(label.text);
    table.labels.push_back(classes.emplace(name, std::ssize(classes)).first->second);
  }
  table.classes = std::ssize(classes);
  if (table.labels.empty()) throw InputError({place.source}, "it has no rows of data");
  if (table.classes > kMostClasses) {
    throw InputError({place.source}, fmt::format("its last column has more than {} different labels", kMostClasses));
  }
  return table;
}

std::vector<std::string> read_sequences(const std::filesystem::path& path, const Place& asked_at, std::int64_t length) {
  const std::string contents = read_text_file(path, asked_at, kLargestFileBytes);
  const auto step = static_cast<std::size_t>(length);
  std::vector<std::string> sequences;
  for (std::string_view text = contents; !text.empty();) {
    const std::string_view line = take_line(text);
    for (std::size_t start = 0; start + 1 < line.size(); start += step)
      sequences.emplace_back(line.substr(start, step + 1));
  }
  if (sequences.empty()) throw InputError({path.string()}, "it has no line of two or more characters");
  return sequences;
}

std::int64_t held_out_rows(std::int64_t rows, double holdout) {
  return static_cast<std::int64_t>(std::ceil(static_cast<double>(rows) * holdout));
}

}  // namespace misstep

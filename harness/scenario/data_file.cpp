#include "harness/scenario/data_file.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <string_view>

#include "harness/support/encoding.h"
#include "harness/support/text.h"

namespace misstep {
namespace {

constexpr std::uintmax_t kLargestFileBytes = std::uintmax_t{1} << 30;

std::string read_data(const std::filesystem::path& path, const Place& asked_at, const std::string& hint) {
  std::error_code ignored;
  if (std::filesystem::is_other(path, ignored)) {
    throw InputError(asked_at, fmt::format("cannot read {}: it is a pipe or a device", in_quotes(path.string())),
                     "every rank reads the data for itself, so it must be in a file");
  }
  std::string text = read_text_file(path, asked_at, kLargestFileBytes);
  refuse_binary(text, {path.string()}, hint);
  return text;
}

}  // namespace

Table read_table(const std::filesystem::path& path, const Place& asked_at, const TableFormat& format) {
  return parse_table(read_data(path, asked_at, "save it as CSV"), path.string(), format);
}

std::vector<std::string> read_sequences(const std::filesystem::path& path, const Place& asked_at, std::int64_t length) {
  const std::string contents = read_data(path, asked_at, "save it as text");
  const auto step = static_cast<std::size_t>(length);
  std::vector<std::string> sequences;
  for (std::string_view text = contents; !text.empty();) {
    const std::string_view line = text.substr(0, text.find_first_of("\r\n"));
    text.remove_prefix(std::min(line.size() + 1, text.size()));
    if (trim(line).empty()) continue;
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

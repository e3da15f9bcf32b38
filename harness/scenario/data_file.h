#pragma once

#include <cstdint>
#include <filesystem>
#include <string>
#include <string_view>
#include <vector>

#include "harness/scenario/scenario.h"
#include "harness/support/input_error.h"

namespace misstep {

/// Rows of numbers, each with a class.
struct Table {
  std::int64_t columns = 0;  ///< The label aside.
  std::vector<double> features;
  std::vector<std::int64_t> labels;  ///< Numbered from 0, in the order of their first appearance.
  std::int64_t classes = 0;
};

/// CSV with a label, a number or a word, in the forms that docs/formats.md lists. Throws InputError.
Table parse_table(std::string_view text, const std::string& source, const TableFormat& format = {});
Table read_table(const std::filesystem::path& path, const Place& asked_at, const TableFormat& format = {});

/// A text's lines, cut into pieces of 2 to `length` + 1 bytes: `length` inputs, and the byte after each.
std::vector<std::string> read_sequences(const std::filesystem::path& path, const Place& asked_at, std::int64_t length);

/// How many of a file's `rows` are held out.
std::int64_t held_out_rows(std::int64_t rows, double holdout);

}  // namespace misstep

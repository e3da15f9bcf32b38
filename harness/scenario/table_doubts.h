#pragma once

// Ways in which a table that reads without a mistake may still mean something else. Each can only refuse the file, by
// throwing InputError, and names the key of TableFormat that settles it.

#include <string>
#include <string_view>
#include <vector>

#include "harness/scenario/csv.h"
#include "harness/scenario/data_file.h"
#include "harness/scenario/table_layout.h"

namespace misstep::csv {

/// A table as it was read.
struct Reading {
  std::string_view text;
  const std::string& source;
  const TableFormat& format;
  const Layout& layout;
  const Table& table;
  const std::vector<Cell>& classes;  ///< The first label of each.
};

void refuse_if_ambiguous(const Reading& reading);

}  // namespace misstep::csv

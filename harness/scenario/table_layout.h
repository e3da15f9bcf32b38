#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "harness/scenario/scenario.h"

namespace misstep::csv {

/// Where a file's data is, below its titles and headers.
struct Layout {
  char separator = ',';
  int first_line = 0;
  std::size_t width = 0;           ///< The label and the index included.
  bool has_index = false;          ///< The first column numbers the rows, as pandas and R write it.
  std::size_t label = 0;           ///< Its column.
  std::vector<std::string> names;  ///< Of the columns, if there is a header.
};

/// Judged from the first rows. A row that may be damaged data counts as data, so that it is reported and not lost.
/// Throws InputError.
Layout find_layout(std::string_view text, const std::string& source, const TableFormat& format = {});

}  // namespace misstep::csv

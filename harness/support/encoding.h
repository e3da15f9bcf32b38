#pragma once

#include <string>
#include <string_view>

#include "harness/support/input_error.h"

namespace misstep {

/// A file's bytes as UTF-8 with no byte-order mark. UTF-16 and UTF-32 are converted, and all else is left as it is.
/// Throws InputError if they are damaged.
std::string to_utf8(std::string bytes, const Place& file);

/// Throws InputError if the bytes start as a workbook, an archive or another well-known binary format does.
void refuse_binary(std::string_view bytes, const Place& file, const std::string& hint);

}  // namespace misstep

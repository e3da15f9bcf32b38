#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "harness/support/input_error.h"

namespace misstep {

/// A hint for a name that is not among `known`: the nearest one if it is near, and otherwise a short list of them all.
std::string suggest(std::string_view name, const std::vector<std::string>& known);

template <typename Range>
std::vector<std::string> strings_of(const Range& names) {
  return {std::begin(names), std::end(names)};
}

/// The `name` of each entry of a catalogue.
template <typename Range>
std::vector<std::string> names_in(const Range& catalogue) {
  std::vector<std::string> names;
  names.reserve(std::size(catalogue));
  for (const auto& entry : catalogue) names.emplace_back(entry.name);
  return names;
}

/// Text that is safe on a terminal and in XML: control characters and broken UTF-8 become visible escapes.
std::string printable(std::string_view text, bool keep_newlines = false);

/// `text` in quotes for a message, printable, and shortened if it is very long.
std::string in_quotes(std::string_view text);

/// One word of a POSIX shell's command line.
std::string shell_word(std::string_view text);

/// Splits text at blanks, with a POSIX shell's quotes and backslashes and none of its expansions. Throws InputError.
std::vector<std::string> shell_words(std::string_view text, const Place& written_at);

/// Such as "41.2 MiB".
std::string byte_size(std::int64_t bytes);

/// Such as "1 batch" and "3 batches". The plural is `singular` and an s unless it is given.
std::string counted(std::int64_t count, std::string_view singular, std::string_view plural = "");

/// Breaks text that starts at column `indent` between words, and indents its later lines alike.
std::string wrapped(std::string_view text, std::size_t indent);

std::string_view trim(std::string_view text);

/// A name as it is compared: trimmed, with its ASCII letters in lower case.
std::string folded(std::string_view name);

/// All of `text` as a decimal number, which may be NaN or infinite.
std::optional<double> parse_number(std::string_view text);

/// A whole file, as UTF-8. Throws InputError at `asked_at` if it is unreadable or too large.
std::string read_text_file(const std::filesystem::path& path, const Place& asked_at, std::uintmax_t max_bytes);

/// A hint for a path that does not exist: a neighbour with nearly its name, or nothing.
std::string suggest_path(const std::filesystem::path& path);

}  // namespace misstep

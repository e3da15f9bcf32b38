#include "harness/support/encoding.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <cstdint>
#include <utility>

namespace misstep {
namespace {

using namespace std::string_view_literals;

struct WideEncoding {
  std::string_view mark;
  std::size_t unit_bytes;
  bool big_endian;

  [[nodiscard]] std::uint32_t unit(std::string_view bytes, std::size_t offset) const {
    std::uint32_t value = 0;
    for (std::size_t i = 0; i < unit_bytes; ++i) {
      value = value << 8 | static_cast<unsigned char>(bytes[offset + (big_endian ? i : unit_bytes - 1 - i)]);
    }
    return value;
  }

  /// Without a mark, the zero bytes of two ASCII characters give it away.
  [[nodiscard]] bool starts(std::string_view bytes) const {
    const auto is_ascii = [&](std::size_t offset) { return unit(bytes, offset) > 0 && unit(bytes, offset) < 0x80; };
    return bytes.starts_with(mark) || (bytes.size() >= 2 * unit_bytes && is_ascii(0) && is_ascii(unit_bytes));
  }
};

/// UTF-32 comes first, because its little-endian mark starts with UTF-16's.
constexpr std::array kWideEncodings{WideEncoding{"\xff\xfe\0\0"sv, 4, false}, WideEncoding{"\0\0\xfe\xff"sv, 4, true},
                                    WideEncoding{"\xff\xfe", 2, false}, WideEncoding{"\xfe\xff", 2, true}};

void append_utf8(std::string& text, std::uint32_t code) {
  const int more = code < 0x80 ? 0 : code < 0x800 ? 1 : code < 0x10000 ? 2 : 3;
  constexpr std::array<std::uint32_t, 4> kLeads{0, 0xc0, 0xe0, 0xf0};
  text += static_cast<char>(kLeads[more] | code >> (6 * more));
  for (int i = more - 1; i >= 0; --i) text += static_cast<char>(0x80 | (code >> (6 * i) & 0x3f));
}

std::string narrowed(std::string_view bytes, const WideEncoding& encoding, const Place& file) {
  std::string text;
  std::size_t offset = 0;
  const auto refuse = [&](std::string_view cause) {
    throw InputError({file.source, static_cast<int>(std::ranges::count(text, '\n')) + 1},
                     fmt::format("this UTF-{} text {}", 8 * encoding.unit_bytes, cause), "save it again, as UTF-8");
  };
  const auto take_unit = [&] {
    if (bytes.size() - offset < encoding.unit_bytes) refuse("ends in the middle of a character");
    return encoding.unit(bytes, std::exchange(offset, offset + encoding.unit_bytes));
  };
  while (offset < bytes.size()) {
    std::uint32_t code = take_unit();
    if (encoding.unit_bytes == 2 && code >= 0xd800 && code < 0xdc00) {
      const std::uint32_t low = take_unit();
      if (low >= 0xdc00 && low < 0xe000) code = 0x10000 + ((code - 0xd800) << 10) + (low - 0xdc00);
    }
    if ((code >= 0xd800 && code < 0xe000) || code > 0x10ffff) refuse("has a damaged character");
    append_utf8(text, code);
  }
  return text;
}

}  // namespace

std::string to_utf8(std::string bytes, const Place& file) {
  const auto wide = std::ranges::find_if(kWideEncodings, [&](const WideEncoding& one) { return one.starts(bytes); });
  if (wide != kWideEncodings.end()) bytes = narrowed(bytes, *wide, file);
  // A tool that does not know the mark keeps it as text, and the next one adds its own.
  std::size_t marks = 0;
  while (std::string_view(bytes).substr(marks).starts_with("\xef\xbb\xbf")) marks += 3;
  bytes.erase(0, marks);
  return bytes;
}

void refuse_binary(std::string_view bytes, const Place& file, const std::string& hint) {
  constexpr std::array<std::pair<std::string_view, std::string_view>, 7> kSignatures{{
      {"PK\x03\x04", "a workbook or a zip archive"},
      {"\xd0\xcf\x11\xe0", "an Excel or Word file"},
      {"\x1f\x8b", "compressed with gzip"},
      {"\x93NUMPY", "a NumPy array"},
      {"PAR1\x15", "a Parquet file"},
      {"%PDF-", "a PDF file"},
      {"{\\rtf", "rich text"},
  }};
  for (const auto& [signature, kind] : kSignatures) {
    if (bytes.starts_with(signature)) throw InputError(file, fmt::format("it is {}, and not plain text", kind), hint);
  }
}

}  // namespace misstep

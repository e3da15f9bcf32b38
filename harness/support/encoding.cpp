#include "harness/support/encoding.h"

#include <fmt/format.h>
#include <iconv.h>
#include <rapidjson/encodedstream.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <cstdint>
#include <system_error>
#include <utility>

namespace misstep {
namespace {

/// By the byte-order mark or, without one, by the zero bytes of two ASCII characters, as in RFC 4627. A detector that
/// guesses from statistics takes short Windows-1252 tables for UTF-16.
rapidjson::UTFType detect(std::string_view bytes) {
  // Two characters of UTF-32. RapidJSON passes over a shorter text, so it is filled with bytes that are in no mark and
  // no ASCII character.
  constexpr std::size_t kHeadBytes = 8;
  std::string head(bytes.substr(0, kHeadBytes));
  head.resize(kHeadBytes, '\x80');
  rapidjson::MemoryStream source(head.data(), head.size());
  rapidjson::AutoUTFInputStream<std::uint32_t, rapidjson::MemoryStream> text(source);
  // RapidJSON takes it on trust that the two are ASCII, but the `lm` also trains on bytes that are no text at all.
  const std::array first_two{text.Take(), text.Take()};
  const auto is_ascii = [](std::uint32_t code) { return code > 0 && code < 0x80; };
  return text.HasBOM() || std::ranges::all_of(first_two, is_ascii) ? text.GetType() : rapidjson::kUTF8;
}

std::string decode(std::string bytes, rapidjson::UTFType type, const Place& file) {
  // In the order of UTFType.
  constexpr std::array kIconvNames{"UTF-8", "UTF-16LE", "UTF-16BE", "UTF-32LE", "UTF-32BE"};
  // At worst, two bytes of UTF-16 become three.
  std::string text(bytes.size() + bytes.size() / 2, '\0');
  char* input = bytes.data();
  char* output = text.data();
  std::size_t unread_bytes = bytes.size();
  std::size_t free_bytes = text.size();

  iconv_t converter = iconv_open("UTF-8", kIconvNames.at(type));
  if (reinterpret_cast<std::intptr_t>(converter) == -1) {
    throw std::system_error(errno, std::generic_category(), fmt::format("iconv lacks {}", kIconvNames.at(type)));
  }
  iconv(converter, &input, &unread_bytes, &output, &free_bytes);
  const bool is_cut_off = errno == EINVAL;
  iconv_close(converter);

  text.resize(text.size() - free_bytes);
  if (unread_bytes == 0) return text;
  throw InputError({file.source, static_cast<int>(std::ranges::count(text, '\n')) + 1},
                   fmt::format("this {} text {}", type < rapidjson::kUTF32LE ? "UTF-16" : "UTF-32",
                               is_cut_off ? "ends in the middle of a character" : "has a damaged character"),
                   "save it again, as UTF-8");
}

}  // namespace

std::string to_utf8(std::string bytes, const Place& file) {
  if (const auto type = detect(bytes); type != rapidjson::kUTF8) bytes = decode(std::move(bytes), type, file);
  // A tool that does not know the mark keeps it as text, and the next one adds its own.
  constexpr std::string_view kMark = "\xef\xbb\xbf";
  std::size_t marks = 0;
  while (std::string_view(bytes).substr(marks).starts_with(kMark)) marks += kMark.size();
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

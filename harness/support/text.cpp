#include "harness/support/text.h"

#include <fmt/format.h>
#include <fmt/ranges.h>
#include <rapidjson/encodings.h>
#include <rapidjson/memorystream.h>

#include <algorithm>
#include <cctype>
#include <cerrno>
#include <charconv>
#include <cstdlib>
#include <cstring>
#include <fstream>
#include <numeric>
#include <utility>

#include "harness/support/encoding.h"

namespace misstep {
namespace {

namespace fs = std::filesystem;

/// No key or file has a longer name, and the time that a comparison takes grows with its length.
constexpr std::size_t kLongestName = 256;
/// A typing mistake changes at most about one letter in three. Beyond that it is another word.
constexpr std::size_t kLettersPerMistake = 3;
/// Shorter beginnings are shared by chance.
constexpr std::size_t kShortestAbbreviation = 4;
/// A longer list would bury the error that it belongs to.
constexpr std::size_t kMostNamesListed = 24;
/// A hint is not worth listing a data set's folder for.
constexpr std::size_t kMostNeighbours = 10000;

/// Insertions, deletions, changes and swaps of neighbours, ignoring case.
std::size_t edit_distance(std::string_view a, std::string_view b) {
  const auto same = [&](std::size_t i, std::size_t j) {
    return std::tolower(static_cast<unsigned char>(a[i])) == std::tolower(static_cast<unsigned char>(b[j]));
  };
  std::vector<std::size_t> older;
  std::vector<std::size_t> previous(b.size() + 1);
  std::iota(previous.begin(), previous.end(), 0);
  for (std::size_t i = 0; i < a.size(); ++i) {
    std::vector<std::size_t> row(b.size() + 1, i + 1);
    for (std::size_t j = 0; j < b.size(); ++j) {
      row[j + 1] = std::min({row[j] + 1, previous[j + 1] + 1, previous[j] + (same(i, j) ? 0 : 1)});
      if (i > 0 && j > 0 && same(i, j - 1) && same(i - 1, j)) row[j + 1] = std::min(row[j + 1], older[j - 1] + 1);
    }
    older = std::move(previous);
    previous = std::move(row);
  }
  return previous.back();
}

std::optional<std::string> nearest(std::string_view name, const std::vector<std::string>& known) {
  if (name.size() > kLongestName) return std::nullopt;
  std::optional<std::string> best;
  const std::size_t limit = std::max<std::size_t>(1, name.size() / kLettersPerMistake);
  std::size_t best_distance = limit + 1;
  for (const std::string& candidate : known) {
    std::size_t distance = edit_distance(name, candidate);
    if (std::min(name.size(), candidate.size()) >= kShortestAbbreviation &&
        (candidate.starts_with(name) || name.starts_with(candidate))) {
      distance = std::min(distance, limit);
    }
    if (distance < best_distance) {
      best_distance = distance;
      best = candidate;
    }
  }
  return best;
}

/// The length of the UTF-8 sequence that starts `text`, or 0 if it is broken, a control character or not allowed in
/// XML.
std::size_t printable_length(std::string_view text) {
  rapidjson::MemoryStream source(text.data(), text.size());
  unsigned code = 0;
  if (!rapidjson::UTF8<>::Decode(source, &code)) return 0;
  const bool is_control = code < 0x20 || (code >= 0x7f && code < 0xa0);
  const bool is_barred_from_xml = code == 0xfffe || code == 0xffff;
  return is_control || is_barred_from_xml ? 0 : source.Tell();
}

}  // namespace

std::string suggest(std::string_view name, const std::vector<std::string>& known) {
  if (const auto near = nearest(name, known)) return fmt::format("did you mean {}?", in_quotes(*near));
  return known.empty() || known.size() > kMostNamesListed ? ""
                                                          : fmt::format("expected one of: {}.", fmt::join(known, ", "));
}

std::string printable(std::string_view text, bool keep_newlines) {
  std::string result;
  while (!text.empty()) {
    const std::size_t length = keep_newlines && text[0] == '\n' ? 1 : printable_length(text);
    result += length > 0 ? text.substr(0, length) : fmt::format("\\x{:02x}", static_cast<unsigned char>(text[0]));
    text.remove_prefix(std::max<std::size_t>(length, 1));
  }
  return result;
}

std::string in_quotes(std::string_view text) {
  constexpr std::size_t kLongest = 300;
  return fmt::format("\"{}{}\"", printable(text.substr(0, kLongest)), text.size() > kLongest ? "..." : "");
}

std::string shell_word(std::string_view text) {
  const auto is_plain = [](unsigned char c) { return std::isalnum(c) || (c != 0 && std::strchr("_-./=:,+@%", c)); };
  if (!text.empty() && std::ranges::all_of(text, is_plain)) return std::string(text);
  std::string word = "'";
  for (const char c : text) word += c == '\'' ? "'\\''" : std::string(1, c);
  return word + "'";
}

std::vector<std::string> shell_words(std::string_view text, const Place& written_at) {
  std::vector<std::string> words;
  bool in_word = false;
  char quote = 0;
  for (std::size_t i = 0; i < text.size(); ++i) {
    const char c = text[i];
    if (quote == 0 && (c == ' ' || c == '\t' || c == '\n')) {
      in_word = false;
      continue;
    }
    if (!std::exchange(in_word, true)) words.emplace_back();
    const bool escapes =
        c == '\\' && i + 1 < text.size() &&
        (quote == 0 || (quote == '"' && std::string_view("\"\\$`").find(text[i + 1]) != std::string_view::npos));
    if (quote == 0 ? c == '"' || c == '\'' : c == quote) {
      quote = quote == 0 ? c : '\0';
    } else {
      words.back() += escapes ? text[++i] : c;
    }
  }
  if (quote != 0) throw InputError(written_at, "a quote is not closed");
  return words;
}

std::string byte_size(std::int64_t bytes) {
  if (bytes < 1024) return counted(bytes, "byte");
  double size = static_cast<double>(bytes) / 1024;
  const char* unit = "KMGTPE";
  for (; size >= 1024; ++unit) size /= 1024;
  return fmt::format("{:.1f} {}iB", size, *unit);
}

std::string counted(std::int64_t count, std::string_view singular, std::string_view plural) {
  if (count == 1) return fmt::format("1 {}", singular);
  return plural.empty() ? fmt::format("{} {}s", count, singular) : fmt::format("{} {}", count, plural);
}

std::string wrapped(std::string_view text, std::size_t indent) {
  constexpr std::size_t kColumns = 100;
  const std::size_t room = kColumns - std::min(indent, kColumns / 2);
  std::string result;
  while (text.size() > room) {
    const std::size_t before = text.rfind(' ', room);
    const std::size_t space = before != std::string_view::npos ? before : text.find(' ');
    if (space == std::string_view::npos) break;
    (result += text.substr(0, space)) += '\n' + std::string(indent, ' ');
    text.remove_prefix(space + 1);
  }
  return result += text;
}

std::string_view trim(std::string_view text) {
  const std::size_t first = text.find_first_not_of(" \t\r\n");
  return first == std::string_view::npos ? "" : text.substr(first, text.find_last_not_of(" \t\r\n") - first + 1);
}

std::string folded(std::string_view name) {
  std::string lower(trim(name));
  for (char& c : lower) c = c >= 'A' && c <= 'Z' ? static_cast<char>(c - 'A' + 'a') : c;
  return lower;
}

std::optional<double> parse_number(std::string_view text) {
  if (text.starts_with('+') && !text.starts_with("+-")) text.remove_prefix(1);
  double number = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), number);
  if (error == std::errc::invalid_argument || end != text.data() + text.size()) return std::nullopt;
  // from_chars does not say whether the number was too large or too small.
  return error == std::errc() ? number : std::strtod(std::string(text).c_str(), nullptr);
}

std::string read_text_file(const fs::path& path, const Place& asked_at, std::uintmax_t max_bytes) {
  const std::string name = asked_at.source == path.string() && asked_at.line == 0 ? "it" : in_quotes(path.string());
  std::error_code ignored;
  if (fs::is_directory(path, ignored)) throw InputError(asked_at, fmt::format("cannot read {}: it is a folder", name));
  std::ifstream stream(path, std::ios::binary);
  if (!stream) {
    const std::string cause = std::strerror(errno);
    throw InputError(asked_at, fmt::format("cannot read {}: {}", name, cause), suggest_path(path));
  }
  const auto refuse_above_limit = [&](std::uintmax_t size) {
    if (size <= max_bytes) return;
    throw InputError(asked_at, fmt::format("cannot read {}: it is larger than the limit of {}", name,
                                           byte_size(static_cast<std::int64_t>(max_bytes))));
  };
  if (fs::is_regular_file(path, ignored)) refuse_above_limit(fs::file_size(path, ignored));
  std::string text;
  for (char block[1 << 16]; stream.read(block, sizeof block) || stream.gcount() > 0;) {
    text.append(block, stream.gcount());
    refuse_above_limit(text.size());
  }
  return to_utf8(std::move(text), {path.string()});
}

std::string suggest_path(const fs::path& path) {
  std::vector<std::string> neighbours;
  std::error_code error;
  for (fs::directory_iterator entry(path.has_parent_path() ? path.parent_path() : ".", error), end;
       !error && entry != end && neighbours.size() < kMostNeighbours; entry.increment(error)) {
    if (entry->path().filename() != path.filename()) neighbours.push_back(entry->path().filename().string());
  }
  std::ranges::sort(neighbours);
  const auto near = nearest(path.filename().string(), neighbours);
  return near ? fmt::format("did you mean {}?", in_quotes((path.parent_path() / *near).string())) : "";
}

}  // namespace misstep

#include "harness/scenario/loose_json.h"

#include <algorithm>
#include <cctype>
#include <initializer_list>

#include "harness/support/text.h"

namespace misstep {
namespace {

bool starts_with_any(std::string_view text, std::initializer_list<std::string_view> starts) {
  return std::ranges::any_of(starts, [&](std::string_view start) { return text.starts_with(start); });
}

/// How much at the start of `rest` means nothing.
std::size_t length_of_filler(std::string_view rest) {
  if (starts_with_any(rest, {"//", "#", "```"})) return std::min(rest.find_first_of("\r\n"), rest.size());
  if (rest.starts_with("/*")) {
    const std::size_t end = rest.find("*/", 2);
    return end == std::string_view::npos ? 0 : end + 2;
  }
  if (rest.starts_with("\u00a0")) return 2;
  if (starts_with_any(rest, {"\u200b", "\u3000", "\ufeff"})) return 3;
  return starts_with_any(rest, {" ", "\t", "\r", "\n"}) ? 1 : 0;
}

std::size_t length_of_string(std::string_view rest) {
  std::size_t end = 1;
  while (end < rest.size() && rest[end] != '"') end += rest[end] == '\\' ? 2 : 1;
  return std::min(end + 1, rest.size());
}

std::string_view word_at(std::string_view rest) {
  const auto end = std::ranges::find_if_not(rest, [](unsigned char c) { return std::isalpha(c) != 0; });
  return rest.substr(0, end - rest.begin());
}

}  // namespace

std::string strict_json(std::string_view text) {
  std::string strict(text);
  std::size_t open_comma = std::string::npos;
  char previous = '[';
  for (std::size_t at = 0; at < text.size();) {
    const std::string_view rest = text.substr(at);
    if (const std::size_t filler = length_of_filler(rest)) {
      strict.replace(at, filler, filler, ' ');
      at += filler;
      continue;
    }
    const char first = rest[0];
    if (rest.starts_with("/*")) break;  // It is never closed.
    if ((first == '}' || first == ']') && open_comma != std::string::npos) strict[open_comma] = ' ';
    const bool follows_value = std::string_view("[{,:").find(previous) == std::string_view::npos;
    open_comma = first == ',' && follows_value ? at : std::string::npos;
    previous = first;

    const std::string word = folded(word_at(rest));
    if (word == "true" || word == "false" || word == "null") strict.replace(at, word.size(), word);
    if (word == "none") strict.replace(at, word.size(), "null");
    at += first == '"' ? length_of_string(rest) : std::max<std::size_t>(word.size(), 1);
  }
  return strict;
}

std::string hint_for_json(std::string_view rest, std::string_view complaint) {
  const auto complains_of = [&](std::string_view words) { return complaint.find(words) != std::string_view::npos; };
  if (complains_of("UTF-8")) return "the file is in another encoding than UTF-8 or UTF-16: save it as UTF-8";
  if (complains_of("after backslash") || complains_of("'\\u' must")) return R"(write a backslash as \\, or use /)";
  if (complains_of("control character")) return R"(a string ends on the line where it starts: write a break as \n)";
  if (rest.empty() || complains_of("unexpected end of input"))
    return "a closing bracket is missing, or the file was cut short";
  if (starts_with_any(rest, {"\u201c", "\u201d", "\u201e", "\u2018", "\u2019"}))
    return R"(these are typographic quotes: use plain ones, ")";
  if (rest[0] == '\'') return "JSON takes double quotes, not single ones";
  if (starts_with_any(rest, {"\u2212", "\u2013"})) return "this is a typographic minus sign: use a plain one, -";
  if (starts_with_any(rest, {"NaN", "Infinity", "-Infinity"})) return "a number must be finite";
  if (complains_of("expected end of input")) return "the file may hold one object only";
  if (!word_at(rest).empty()) return "a key or a name goes in double quotes";
  if (std::isdigit(static_cast<unsigned char>(rest[0])) != 0 || starts_with_any(rest, {".", "+", "-", "_"}))
    return "write a number like 1000, 0.5 or 1e-3, with a comma between values";
  if (rest[0] == '"' && (complains_of("expected '}'") || complains_of("expected ']'")))
    return "a comma may be missing before this";
  return "";
}

}  // namespace misstep

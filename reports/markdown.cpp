#include "reports/markdown.h"

#include <algorithm>
#include <cctype>

#include "harness/support/text.h"

namespace misstep::reports {

std::string markup_text(std::string_view text, bool keep_newlines) {
  std::string xml;
  for (const char c : printable(text, keep_newlines)) {
    xml += c == '&' ? "&amp;" : c == '<' ? "&lt;" : c == '>' ? "&gt;" : c == '"' ? "&quot;" : std::string(1, c);
  }
  return xml;
}

std::string markdown_text(std::string_view text) {
  const std::string safe = markup_text(text);
  const auto in_word = [&](std::size_t i) {
    return i < safe.size() && std::isalnum(static_cast<unsigned char>(safe[i])) != 0;
  };
  std::string markdown;
  for (std::size_t i = 0; i < safe.size(); ++i) {
    const char c = safe[i];
    // A bare address would become a link, and :name: a picture.
    const bool special = std::string_view("\\`*[]|~$#!@").find(c) != std::string_view::npos ||
                         (c == '_' && !(in_word(i - 1) && in_word(i + 1))) ||
                         (c == ':' && i + 1 < safe.size() && safe[i + 1] != ' ') ||
                         (c == '.' && markdown.ends_with("www"));
    if (special) markdown += '\\';
    markdown += c;
  }
  return markdown;
}

std::string markdown_table(const std::vector<std::vector<std::string>>& rows) {
  constexpr std::size_t kWidestPadding = 40;
  std::vector<std::size_t> widths(rows.front().size(), 3);
  for (const auto& row : rows) {
    for (std::size_t i = 0; i < row.size(); ++i)
      widths[i] = std::max(widths[i], std::min(columns_of(markdown_text(row[i])), kWidestPadding));
  }
  std::string table;
  for (const auto& row : rows) {
    for (std::size_t i = 0; i < row.size(); ++i) table += "| " + padded(markdown_text(row[i]), widths[i] + 1);
    table += "|\n";
    if (&row != &rows.front()) continue;
    for (const std::size_t width : widths) table += '|' + std::string(width + 2, '-');
    table += "|\n";
  }
  return table;
}

std::size_t columns_of(std::string_view text) {
  return std::ranges::count_if(text, [](char c) { return (c & 0xc0) != 0x80; });
}

std::string padded(std::string text, std::size_t columns) {
  text.append(columns - std::min(columns, columns_of(text)), ' ');
  return text;
}

}  // namespace misstep::reports

#include "harness/scenario/csv.h"

#include <fmt/format.h>

#include <algorithm>
#include <utility>

#include "harness/support/text.h"

namespace misstep::csv {
namespace {

constexpr std::size_t kMostColumns = 1000000;
constexpr std::string_view kNoBreakSpace = "\u00a0";
constexpr std::string_view kMinusSign = "\u2212";

/// Fixed-width exports pad with NULs, and web pages with no-break spaces.
std::string_view without_padding(std::string_view text) {
  for (std::size_t before = 0; before != text.size();) {
    before = text.size();
    text = trim(text);
    if (text.starts_with(kNoBreakSpace)) text.remove_prefix(kNoBreakSpace.size());
    if (text.ends_with(kNoBreakSpace)) text.remove_suffix(kNoBreakSpace.size());
    if (text.ends_with('\0')) text.remove_suffix(1);
  }
  return text;
}

}  // namespace

Reader::Reader(std::string_view text, char separator, std::string source, bool hash_comments)
    : text_(text), separator_(separator), source_(std::move(source)), hash_comments_(hash_comments) {}

bool Reader::at_end_of_line() const {
  return offset_ == text_.size() || text_[offset_] == '\n' || text_[offset_] == '\r';
}

bool Reader::at_separator() const {
  return offset_ < text_.size() && (text_[offset_] == separator_ || (separator_ == ' ' && text_[offset_] == '\t'));
}

bool Reader::at_comment() const {
  const std::string_view rest = text_.substr(offset_);
  if (!rest.starts_with('#')) return rest.starts_with("//") || rest.starts_with("```") || rest.starts_with("sep=");
  if (!hash_comments_) return false;
  // A spreadsheet writes these in place of a number, and that row must not vanish.
  const std::size_t hashes = rest.find_first_not_of('#');
  if (separator_ != ' ' && hashes > 2 && hashes < rest.size() && rest[hashes] == separator_) return false;
  return std::ranges::none_of(
      std::initializer_list<std::string_view>{"#N/A", "#DIV/0!", "#VALUE!", "#REF!", "#NAME?", "#NUM!", "#NULL!"},
      [&](std::string_view error) { return rest.starts_with(error); });
}

void Reader::skip_spaces() {
  while (offset_ < text_.size() && (text_[offset_] == ' ' || (text_[offset_] == '\t' && separator_ != '\t'))) ++offset_;
}

/// A line may end as on Unix, Windows or an old Mac.
void Reader::advance() {
  if (offset_ == text_.size()) return;
  const bool ends_line = at_end_of_line();
  offset_ += ends_line && text_.substr(offset_, 2) == "\r\n" ? 2 : 1;
  if (!ends_line) return;
  ++line_;
  line_start_ = offset_;
}

Cell Reader::take_cell() {
  Cell cell{.line = line_, .column = static_cast<int>(offset_ - line_start_ + 1)};
  skip_spaces();
  const std::size_t start = offset_;
  const bool has_quotes = text_.substr(start).starts_with('"');
  // A doubled quote closes the quotes and opens them again.
  for (bool quoted = false; quoted || !(at_end_of_line() || at_separator()); advance()) {
    if (offset_ == text_.size()) throw InputError({source_, cell.line, cell.column}, "this quote is never closed");
    if (has_quotes && text_[offset_] == '"') quoted = !quoted;
  }
  cell.text = without_padding(text_.substr(start, offset_ - start));
  if (has_quotes && cell.text.ends_with('"')) cell.text = without_padding(cell.text.substr(1, cell.text.size() - 2));
  return cell;
}

bool Reader::next(Row& row) {
  for (row.width = 0; row.width == 0 && offset_ < text_.size(); advance()) {
    row.cells.clear();
    skip_spaces();
    if (at_comment()) offset_ = std::min(text_.find_first_of("\r\n", offset_), text_.size());
    for (bool more = true; more; offset_ += more ? 1 : 0) {
      if (row.cells.size() == kMostColumns) {
        throw InputError({source_, line_}, fmt::format("this row has more than the limit of {} columns", kMostColumns));
      }
      if (!row.cells.emplace_back(take_cell()).text.empty()) row.width = row.cells.size();
      more = at_separator();
    }
  }
  return row.width > 0;
}

bool is_grouped(std::string_view text, char mark) {
  constexpr std::size_t kGroup = 4;  // The mark and three digits.
  text.remove_prefix(std::min(text.find_first_not_of("+-"), text.size()));
  if (text.size() <= kGroup || text.size() % kGroup == 0 || text[0] == '0') return false;
  for (std::size_t i = 0; i < text.size(); ++i) {
    if ((text.size() - i) % kGroup == 0 ? text[i] != mark : (text[i] < '0' || text[i] > '9')) return false;
  }
  return true;
}

std::optional<Number> number_in(std::string_view text) {
  const auto mark = text.find('.') != std::string_view::npos ? Number::Mark::point : Number::Mark::none;
  if (const auto value = parse_number(text)) return Number{*value, mark};

  std::string plain(text);
  if (text.starts_with(kMinusSign)) plain.replace(0, kMinusSign.size(), "-");
  const std::size_t comma = plain.find(',');
  if (comma != std::string::npos) plain[comma] = '.';
  const auto value = parse_number(plain);
  if (!value || plain.ends_with('.')) return std::nullopt;
  if (comma == std::string::npos) return Number{*value, mark};
  const std::size_t first = plain.find_first_not_of("+-");
  const bool could_group = comma > first && comma - first <= 3 && plain[first] != '0' && plain.size() == comma + 4 &&
                           plain.find_first_of("eE") == std::string::npos;
  return Number{*value, could_group ? Number::Mark::comma_or_thousands : Number::Mark::comma};
}

}  // namespace misstep::csv

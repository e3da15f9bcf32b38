#include "harness/support/json_writer.h"

#include <fmt/format.h>

#include <algorithm>
#include <charconv>
#include <cmath>
#include <iterator>
#include <nlohmann/json.hpp>
#include <utility>

namespace misstep {

JsonWriter& JsonWriter::key(std::string_view name) {
  value(name);
  text_ += indented_depth_ > 0 ? ": " : ":";
  after_key_ = true;
  return *this;
}

void JsonWriter::value(std::string_view text) {
  if (std::ranges::all_of(text, [](char c) { return c >= ' ' && c <= '~' && c != '"' && c != '\\'; })) {
    raw("\"");
    (text_ += text) += '"';
  } else {
    raw(nlohmann::json(text).dump(-1, ' ', /*ensure_ascii=*/false, nlohmann::json::error_handler_t::replace));
  }
}

void JsonWriter::value(double number) {
  if (std::isnan(number)) return value("nan");
  if (std::isinf(number)) return value(number > 0 ? "inf" : "-inf");
  separate();
  fmt::format_to(std::back_inserter(text_), "{}", number);
}

void JsonWriter::rounded(double number, int digits) {
  if (!std::isfinite(number)) return value(number);
  char buffer[32];
  raw({buffer, std::to_chars(buffer, std::end(buffer), number, std::chars_format::general, digits).ptr});
}

void JsonWriter::raw(std::string_view json) {
  separate();
  text_ += json;
}

std::string JsonWriter::take() { return std::exchange(text_, {}); }

void JsonWriter::open(char bracket) {
  raw({&bracket, 1});
  ++depth_;
  first_ = true;
}

void JsonWriter::close(char bracket) {
  if (depth_-- <= indented_depth_ && !first_) new_line();
  text_ += bracket;
  first_ = false;
}

void JsonWriter::separate() {
  if (std::exchange(after_key_, false) || depth_ == 0) return;
  const bool first = std::exchange(first_, false);
  if (!first) text_ += ',';
  if (depth_ <= indented_depth_) {
    new_line();
  } else if (!first && indented_depth_ > 0) {
    text_ += ' ';
  }
}

void JsonWriter::new_line() { (text_ += '\n').append(static_cast<std::size_t>(depth_) * 2, ' '); }

}  // namespace misstep

#pragma once

#include <concepts>
#include <cstdint>
#include <optional>
#include <ranges>
#include <string>
#include <string_view>

#include "harness/support/names.h"

namespace misstep {

/// Writes JSON as it is given, without building a tree: a history or a report may hold millions of values.
/// JSON has no NaN, so non-finite numbers become the strings "nan", "inf" and "-inf".
class JsonWriter {
 public:
  /// Containers down to `indented_depth` get a line for each member, and deeper ones stay on one line.
  explicit JsonWriter(int indented_depth = 0) : indented_depth_(indented_depth) {}

  template <typename Body>
  void object(const Body& body) {
    open('{');
    body();
    close('}');
  }
  template <typename Body>
  void list(const Body& body) {
    open('[');
    body();
    close(']');
  }
  template <typename Range, typename Write>
  void array(const Range& items, const Write& write) {
    list([&] {
      for (const auto& item : items) write(item);
    });
  }
  JsonWriter& key(std::string_view name);
  template <typename Value>
  void field(std::string_view name, const Value& item) {
    key(name).value(item);
  }

  void value(std::nullopt_t /*none*/) { raw("null"); }
  void value(std::string_view text);
  void value(double number);
  template <std::integral Integer>
  void value(Integer number) {
    if constexpr (std::same_as<Integer, bool>) {
      raw(number ? "true" : "false");
    } else {
      raw(std::to_string(number));
    }
  }
  template <NamedEnum Enum>
  void value(Enum item) {
    value(name_of(item));
  }
  template <typename Value>
  void value(const std::optional<Value>& item) {
    item ? value(*item) : value(std::nullopt);
  }
  template <std::ranges::range Range>
    requires(!std::convertible_to<Range, std::string_view>)
  void value(const Range& items) {
    array(items, [this](const auto& item) { this->value(item); });
  }
  /// A number to so many significant digits.
  void rounded(double number, int digits);
  /// A value that is JSON already.
  void raw(std::string_view json);

  /// Hands over what has been written so far. Writing may go on.
  std::string take();

 private:
  void open(char bracket);
  void close(char bracket);
  void separate();
  void new_line();

  std::string text_;
  int indented_depth_;
  int depth_ = 0;
  bool first_ = true;
  bool after_key_ = false;
};

}  // namespace misstep

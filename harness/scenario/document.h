#pragma once

#include <cstdint>
#include <filesystem>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include "harness/support/input_error.h"

namespace misstep {

/// A JSON value that remembers where it was written, through inheritance and overrides, so that an error can say.
struct Node {
  struct Object {};
  struct List {};
  std::variant<std::nullptr_t, bool, std::uint64_t, double, std::string, Object, List> value;
  std::vector<Node> children;
  Place place;
  std::string key;  ///< In the object that holds it.
  Place key_place;

  template <typename Type>
  [[nodiscard]] bool is() const {
    return std::holds_alternative<Type>(value);
  }
  /// The member at a dotted path such as "faults.0.batch", or null.
  [[nodiscard]] const Node* find(std::string_view path) const;
  /// Where `path` was written or, if it was not, the nearest thing around it that was.
  [[nodiscard]] const Place& place_of(std::string_view path) const;
  /// Takes a member out, and returns whether there was one.
  bool extract(std::string_view member, Node& into);
  /// For a message: a scalar as it is written, and otherwise its kind.
  [[nodiscard]] std::string describe() const;
};

/// JSON, as loose as `strict_json` allows. A repeated key is an error.
/// With `has_lines` false, places name `source` alone.
Node parse_document(std::string_view text, const std::string& source, bool has_lines = true);

/// Gives a scenario's keys, at every depth, the spelling that the schema has, and drops those that are comments.
void fold_keys(Node& node);

/// Lays `top` over `base`. Objects merge at every depth, and anything else replaces.
void merge(Node& base, Node top);

/// Merges `value` in at a dotted path, which was written at `path_place`.
void merge_at(Node& root, std::string_view path, const Place& path_place, Node value);

}  // namespace misstep

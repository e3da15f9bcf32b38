#include "harness/scenario/document.h"

#include <fmt/format.h>

#include <algorithm>
#include <charconv>
#include <nlohmann/json.hpp>
#include <set>
#include <sstream>
#include <utility>

#include "harness/scenario/loose_json.h"
#include "harness/support/overloaded.h"
#include "harness/support/text.h"

namespace misstep {
namespace {

constexpr std::size_t kDeepestNesting = 64;
constexpr std::size_t kMostKeys = 1000;

/// Builds nodes from nlohmann's events. The parser gives no positions, so they come from how far it has read.
class Builder : public nlohmann::json::json_sax_t {
 public:
  Builder(std::string_view text, std::string source, bool has_lines)
      : text_(text),
        // A bare word on the command line, such as None or 1#2, stays what it is.
        strict_(has_lines || text.starts_with('{') || text.starts_with('[') ? strict_json(text) : std::string(text)),
        stream_(strict_),
        place_{std::move(source), 1, 1},
        has_lines_(has_lines) {}

  Node build() {
    if (trim(strict_).empty()) throw InputError(here(), "invalid JSON: it is empty");
    nlohmann::json::sax_parse(stream_, this, nlohmann::json::input_format_t::json, /*strict=*/true,
                              /*ignore_comments=*/true);
    return std::move(root_);
  }

  bool null() override { return add({nullptr}); }
  bool boolean(bool value) override { return add({value}); }
  bool number_integer(std::int64_t value) override { return add({static_cast<double>(value)}, /*read_ahead=*/1); }
  bool number_unsigned(std::uint64_t value) override { return add({value}, /*read_ahead=*/1); }
  bool number_float(double value, const std::string& /*text*/) override { return add({value}, /*read_ahead=*/1); }
  bool string(std::string& value) override { return add({std::move(value)}); }
  bool binary(binary_t& /*value*/) override { return false; }
  bool start_object(std::size_t /*size*/) override { return add({Node::Object{}}); }
  bool start_array(std::size_t /*size*/) override { return add({Node::List{}}); }
  bool end_object() override { return close(); }
  bool end_array() override { return close(); }

  bool key(std::string& name) override {
    key_place_ = take_token(0);
    if (!open_.back().keys.insert(name).second) {
      throw InputError(key_place_, fmt::format("the key {} is repeated", in_quotes(name)), "keep one of the two");
    }
    key_ = std::move(name);
    return true;
  }

  bool parse_error(std::size_t position, const std::string& /*token*/,
                   const nlohmann::json::exception& error) override {
    const std::string_view rest = std::string_view(strict_).substr(next_token());
    advance_to(std::min(position > 0 ? position - 1 : 0, text_.size()));
    std::string_view cause = error.what();
    const std::size_t dash = cause.find(" - ");
    cause.remove_prefix(dash != std::string_view::npos ? dash + 3 : cause.find("] ") + 2);
    throw InputError(here(), "invalid JSON: " + printable(cause.substr(0, 300)), hint_for_json(rest, cause));
  }

 private:
  struct Open {
    Node* node;
    std::set<std::string> keys;
  };

  bool add(Node node, std::size_t read_ahead = 0) {
    node.place = take_token(read_ahead);
    node.key = std::exchange(key_, {});
    node.key_place = std::exchange(key_place_, {});
    Node& added = open_.empty() ? root_ = std::move(node) : open_.back().node->children.emplace_back(std::move(node));
    if (!added.is<Node::Object>() && !added.is<Node::List>()) return true;
    if (open_.size() == kDeepestNesting) {
      throw InputError(added.place, fmt::format("the nesting is deeper than the limit of {}", kDeepestNesting));
    }
    open_.push_back({&added});
    return true;
  }

  bool close() {
    take_token(0);
    open_.pop_back();
    return true;
  }

  [[nodiscard]] std::size_t next_token() const {
    return std::min(strict_.find_first_not_of(" \t\r\n,:", offset_), strict_.size());
  }

  /// The place of the token that the parser has just read. It reads one character past a number.
  Place take_token(std::size_t read_ahead) {
    advance_to(next_token());
    Place start = here();
    advance_to(static_cast<std::size_t>(stream_.rdbuf()->pubseekoff(0, std::ios::cur, std::ios::in)) - read_ahead);
    return start;
  }

  void advance_to(std::size_t offset) {
    for (; offset_ < offset; ++offset_) {
      const bool continues_character = (text_[offset_] & 0xc0) == 0x80;
      const bool ends_line = text_[offset_] == '\n' || (text_[offset_] == '\r' && text_.substr(offset_, 2) != "\r\n");
      place_.line += ends_line ? 1 : 0;
      place_.column = ends_line ? 1 : place_.column + (continues_character ? 0 : 1);
    }
  }

  [[nodiscard]] Place here() const { return has_lines_ ? place_ : Place{place_.source}; }

  std::string_view text_;
  std::string strict_;
  std::istringstream stream_;
  std::size_t offset_ = 0;
  Place place_;
  bool has_lines_;
  Node root_;
  std::vector<Open> open_;
  std::string key_;
  Place key_place_;
};

/// Cuts the first step off a dotted path.
std::string_view take_step(std::string_view& path) {
  const std::string_view step = path.substr(0, path.find('.'));
  path.remove_prefix(std::min(step.size() + 1, path.size()));
  return step;
}

template <typename AnyNode>
AnyNode* child_of(AnyNode& parent, std::string_view step) {
  if (parent.template is<Node::List>()) {
    std::size_t index = 0;
    std::from_chars(step.data(), step.data() + step.size(), index);
    return index < parent.children.size() && step == std::to_string(index) ? &parent.children[index] : nullptr;
  }
  const auto found = std::ranges::find(parent.children, step, &Node::key);
  return found != parent.children.end() ? &*found : nullptr;
}

}  // namespace

const Node* Node::find(std::string_view path) const {
  const Node* node = this;
  while (node != nullptr && !path.empty()) node = child_of(*node, take_step(path));
  return node;
}

const Place& Node::place_of(std::string_view path) const {
  const Node* child = path.empty() ? nullptr : child_of(*this, take_step(path));
  return child != nullptr ? child->place_of(path) : place;
}

bool Node::extract(std::string_view member, Node& into) {
  const auto found = std::ranges::find(children, member, &Node::key);
  if (found == children.end()) return false;
  into = std::move(*found);
  children.erase(found);
  return true;
}

std::string Node::describe() const {
  return std::visit(Overloaded{[](std::nullptr_t) -> std::string { return "null"; },
                               [](Object) -> std::string { return "an object"; },
                               [&](List) -> std::string { return children.empty() ? "an empty list" : "a list"; },
                               [](const std::string& text) { return in_quotes(text); },
                               [](auto scalar) { return fmt::format("{}", scalar); }},
                    value);
}

Node parse_document(std::string_view text, const std::string& source, bool has_lines) {
  return Builder(text, source, has_lines).build();
}

void fold_keys(Node& node) {
  if (node.is<Node::Object>()) {
    if (node.children.size() > kMostKeys) {
      throw InputError(node.place, fmt::format("this object has more than the limit of {} keys", kMostKeys));
    }
    std::set<std::string> keys;
    for (Node& member : node.children) {
      const std::string written = std::exchange(member.key, folded(member.key));
      if (keys.insert(member.key).second) continue;
      throw InputError(member.key_place, fmt::format("the key {} is repeated", in_quotes(written)),
                       "letter case does not tell keys apart: keep one of the two");
    }
    std::erase_if(node.children, [](const Node& member) {
      return member.key == "$schema" || member.key == "$comment" || member.key == "_comment" || member.key == "//";
    });
  }
  for (Node& child : node.children) fold_keys(child);
}

void merge(Node& base, Node top) {
  if (!base.is<Node::Object>() || !top.is<Node::Object>()) {
    base = std::move(top);
    return;
  }
  base.place = top.place;
  for (Node& member : top.children) {
    Node* existing = child_of(base, member.key);
    if (existing != nullptr) {
      merge(*existing, std::move(member));
    } else {
      base.children.push_back(std::move(member));
    }
  }
}

void merge_at(Node& root, std::string_view path, const Place& path_place, Node value) {
  if (path.empty() || path.ends_with('.') || std::ranges::count(path, '.') >= std::ptrdiff_t{kDeepestNesting}) {
    throw InputError(path_place, in_quotes(path) + " is not a path to a key", "write it like trainer.precision");
  }
  Node* node = &root;
  while (!path.empty()) {
    const std::string_view step = take_step(path);
    Node* child = child_of(*node, step);
    if (child == nullptr && node->is<Node::List>()) {
      throw InputError(path_place, fmt::format("{} has no item {}", in_quotes(node->key), in_quotes(step)),
                       fmt::format("it has {}, numbered from 0", counted(std::ssize(node->children), "item")));
    }
    if (child == nullptr) {
      if (!node->is<Node::Object>()) node->place = path_place;
      node->value = Node::Object{};
      child =
          &node->children.emplace_back(Node{.place = path_place, .key = std::string(step), .key_place = path_place});
    }
    node = child;
  }
  value.key = node->key;
  value.key_place = node->key_place;
  merge(*node, std::move(value));
}

}  // namespace misstep

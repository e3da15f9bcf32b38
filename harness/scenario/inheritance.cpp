#include "harness/scenario/inheritance.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <utility>

#include "harness/support/text.h"

namespace misstep {
namespace {

namespace fs = std::filesystem;

constexpr std::uintmax_t kLargestScenarioBytes = 4 << 20;
constexpr std::size_t kLongestChain = 64;
constexpr std::size_t kMostVariants = 10000;

Node load(const fs::path& file, const Place& asked_at, std::vector<std::string>& chain) {
  const auto is_same_file = [&](const std::string& earlier) {
    std::error_code ignored;
    return fs::equivalent(earlier, file, ignored);
  };
  if (std::ranges::any_of(chain, is_same_file)) {
    throw InputError(asked_at,
                     fmt::format("\"extends\" forms a cycle: {} -> {}", fmt::join(chain, " -> "), file.string()));
  }
  if (chain.size() == kLongestChain) {
    throw InputError(asked_at, fmt::format("\"extends\" goes through more than {} files", kLongestChain));
  }
  chain.push_back(file.string());

  Node document = parse_document(read_text_file(file, asked_at, kLargestScenarioBytes), file.string());
  if (!document.is<Node::Object>()) {
    throw InputError(document.place, "a scenario must be an object, not " + document.describe());
  }
  Node extends;
  if (!document.extract("extends", extends)) return document;
  if (!extends.is<std::string>()) throw InputError(extends.place, "extends must be a path, not " + extends.describe());
  Node base = load(beside(extends.place, std::get<std::string>(extends.value)), extends.place, chain);
  Node base_name;
  base.extract("name", base_name);
  merge(base, std::move(document));
  return base;
}

/// A scalar stands for itself in a name. Anything larger, or a repeat, is known by its place on the axis.
std::string label_of(const Node& axis, std::size_t index) {
  const Node& value = axis.children[index];
  const auto is_same = [&](const Node& other) { return other.describe() == value.describe(); };
  if (value.is<Node::Object>() || value.is<Node::List>() || std::any_of(axis.children.data(), &value, is_same)) {
    return fmt::format("{}#{}", axis.key, index);
  }
  return axis.key + "=" + (value.is<std::string>() ? std::get<std::string>(value.value) : value.describe());
}

std::vector<Node> take_axes(Node& document, const std::vector<Override>& overrides) {
  Node matrix;
  if (!document.extract("matrix", matrix) || matrix.is<std::nullptr_t>()) return {};
  if (!matrix.is<Node::Object>()) throw InputError(matrix.place, "matrix must be an object, not " + matrix.describe());
  std::size_t variants = 1;
  for (Node& axis : matrix.children) {
    if (!axis.is<Node::List>() || axis.children.empty()) {
      throw InputError(axis.place, fmt::format("the matrix key {} must have a list of values, not {}",
                                               in_quotes(axis.key), axis.describe()));
    }
    for (const Override& override : overrides) {
      if (override.path == axis.key && !override.only_if_unset) axis.children = {override.value};
    }
    variants *= axis.children.size();
    if (variants > kMostVariants) {
      throw InputError(matrix.place,
                       fmt::format("the matrix has more than the limit of {} combinations", kMostVariants));
    }
  }
  return std::move(matrix.children);
}

void set(Node& document, const std::string& path, const Place& place, const Node& value) {
  const std::string first_key = path.substr(0, path.find('.'));
  if (first_key == "extends" || first_key == "matrix") {
    throw InputError(place, in_quotes(first_key) + " can be written only at the top of a scenario file");
  }
  merge_at(document, path, place, value);
}

}  // namespace

fs::path beside(const Place& written_at, const std::string& path) {
  return written_at.line > 0 ? fs::path(written_at.source).parent_path() / path : fs::path(path);
}

Node load_with_bases(const fs::path& file) {
  std::vector<std::string> chain;
  return load(file, {file.string()}, chain);
}

std::vector<Variant> expand(Node document, const std::vector<Override>& overrides) {
  const std::vector<Node> axes = take_axes(document, overrides);
  std::vector<Variant> variants{{std::move(document)}};
  for (const Node& axis : axes) {
    std::vector<Variant> wider;
    for (const Variant& variant : variants) {
      for (std::size_t i = 0; i < axis.children.size(); ++i) {
        Variant& added = wider.emplace_back(variant);
        set(added.document, axis.key, axis.key_place, axis.children[i]);
        added.label += (added.label.empty() ? "[" : ",") + label_of(axis, i);
      }
    }
    variants = std::move(wider);
  }
  for (Variant& variant : variants) {
    if (!axes.empty()) variant.label += "]";
    for (const Override& override : overrides) {
      if (override.only_if_unset && variant.document.find(override.path) != nullptr) continue;
      set(variant.document, override.path, override.value.place, override.value);
    }
  }
  return variants;
}

}  // namespace misstep

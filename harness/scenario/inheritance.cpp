#include "harness/scenario/inheritance.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <set>
#include <utility>

#include "harness/support/encoding.h"
#include "harness/support/text.h"

namespace misstep {
namespace {

namespace fs = std::filesystem;

constexpr std::uintmax_t kLargestScenarioBytes = 4 << 20;
constexpr std::size_t kLongestChain = 64;
constexpr std::size_t kMostVariants = 10000;
constexpr std::size_t kMostExpandedBytes = std::size_t{1} << 30;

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

  const std::string text = read_text_file(file, asked_at, kLargestScenarioBytes);
  refuse_binary(text, {file.string()}, "a scenario is a JSON file");
  Node document = parse_document(text, file.string());
  fold_keys(document);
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
std::vector<std::string> labels_of(const Node& axis) {
  std::vector<std::string> labels;
  std::set<std::string> seen;
  for (const Node& value : axis.children) {
    const bool stands_for_itself =
        !value.is<Node::Object>() && !value.is<Node::List>() && seen.insert(value.describe()).second;
    const std::string text = value.is<std::string>() ? std::get<std::string>(value.value) : value.describe();
    labels.push_back(stands_for_itself ? axis.key + "=" + text : fmt::format("{}#{}", axis.key, labels.size()));
  }
  return labels;
}

std::size_t bytes_in(const Node& node) {
  std::size_t bytes = sizeof(Node) + node.key.size() + node.place.source.size() + node.key_place.source.size();
  if (const auto* text = std::get_if<std::string>(&node.value)) bytes += text->size();
  for (const Node& child : node.children) bytes += bytes_in(child);
  return bytes;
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
  std::size_t bytes = variants * bytes_in(document);
  for (const Node& axis : matrix.children) {
    // The key is in every combination, as a path and in the name.
    const std::size_t steps = std::ranges::count(axis.key, '.') + 1;
    bytes += variants / axis.children.size() * bytes_in(axis) + variants * (steps * sizeof(Node) + 2 * axis.key.size());
  }
  if (bytes > kMostExpandedBytes) {
    throw InputError(matrix.place, fmt::format("the matrix's {} combinations would take more than the limit of {}",
                                               variants, byte_size(kMostExpandedBytes)));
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
  if (path.find('\0') != std::string::npos) throw InputError(written_at, "a path cannot hold a NUL character");
  const fs::path folder = written_at.line > 0 ? fs::path(written_at.source).parent_path() : fs::path();
  std::string with_slashes = path;
  std::ranges::replace(with_slashes, '\\', '/');
  std::error_code ignored;
  const bool from_windows = !fs::exists(folder / path, ignored) && fs::exists(folder / with_slashes, ignored);
  return folder / (from_windows ? with_slashes : path);
}

Node load_with_bases(const fs::path& file) {
  std::vector<std::string> chain;
  return load(file, {file.string()}, chain);
}

std::vector<Variant> expand(Node document, const std::vector<Override>& overrides) {
  const std::vector<Node> axes = take_axes(document, overrides);
  std::vector<Variant> variants{{std::move(document)}};
  for (const Node& axis : axes) {
    const std::vector<std::string> labels = labels_of(axis);
    std::vector<Variant> wider;
    for (Variant& variant : variants) {
      for (std::size_t i = 0; i < labels.size(); ++i) {
        Variant& added = wider.emplace_back(i + 1 < labels.size() ? variant : std::exchange(variant, {}));
        set(added.document, axis.key, axis.key_place, axis.children[i]);
        added.label += (added.label.empty() ? "[" : ",") + labels[i];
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

#include "harness/engine/subjects/program/caches.h"

#include <fnmatch.h>
#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <functional>
#include <string>
#include <vector>

#include "harness/native/shadow/layout.h"

namespace misstep::engine::program {
namespace {

namespace fs = std::filesystem;

/// A script may keep its own files under a cache's folder, so each cache says which are its own.
struct Cache {
  fs::path root;
  std::function<bool(const fs::path& relative, const fs::path& in_shadow)> owns;
};

fs::path variable_or(std::initializer_list<const char*> names, const fs::path& otherwise) {
  for (const char* name : names) {
    const char* value = std::getenv(name);
    if (value != nullptr && *value != '\0') return value;
  }
  return otherwise;
}

bool matches(const fs::path& path, std::initializer_list<const char*> patterns) {
  return std::ranges::any_of(patterns, [&](const char* pattern) { return fnmatch(pattern, path.c_str(), 0) == 0; });
}

std::vector<Cache> caches() {
  const fs::path base = variable_or({"XDG_CACHE_HOME"}, variable_or({"HOME"}, "/nonexistent") / ".cache");
  const fs::path hugging_face = variable_or({"HF_HOME"}, base / "huggingface");
  const fs::path data_sets = variable_or({"HF_DATASETS_CACHE"}, hugging_face / "datasets");
  const auto is_data_set = [data_sets](const fs::path& relative, const fs::path& in_shadow) {
    std::error_code ignored;
    const auto describes = [&](const fs::path& file) {
      return fs::exists(file.parent_path() / "dataset_info.json", ignored);
    };
    return matches(relative, {"downloads/*"}) || (matches(relative, {"*.arrow", "*/dataset_info.json"}) &&
                                                  (describes(in_shadow) || describes(data_sets / relative)));
  };
  return {{variable_or({"HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE"}, hugging_face / "hub"),
           [](const fs::path& relative, const fs::path&) {
             return matches(relative, {"models--*/*", "datasets--*/*", "spaces--*/*", "blobs/*"});
           }},
          {data_sets, is_data_set},
          {variable_or({"TORCH_HOME"}, base / "torch") / "hub", [](const fs::path&, const fs::path&) { return true; }}};
}

/// It appears whole, and only under a free name.
void publish(const fs::path& from, const fs::path& to) {
  std::error_code error;
  if (fs::exists(fs::symlink_status(to, error))) return;
  fs::create_directories(to.parent_path(), error);
  if (fs::is_symlink(from, error)) return fs::copy_symlink(from, to, error);
  fs::create_hard_link(from, to, error);
  if (!error) return;
  const fs::path partial = to.string() + ".misstep-" + std::to_string(getpid()) + ".partial";
  if (fs::copy_file(from, partial, error)) fs::create_hard_link(partial, to, error);
  fs::remove(partial, error);
}

}  // namespace

void publish_downloads(const fs::path& shadow) {
  for (const Cache& cache : caches()) {
    std::error_code error;
    const fs::path real = fs::weakly_canonical(cache.root, error);
    if (error || !real.is_absolute()) continue;
    const fs::path view = shadow.string() + std::string(shadow::kTree) + real.string();
    std::vector<fs::path> found;
    for (fs::recursive_directory_iterator entry(view, error), end; !error && entry != end; entry.increment(error)) {
      std::error_code ignored;
      const fs::path relative = entry->path().lexically_relative(view);
      const bool is_new = entry->is_symlink(ignored)
                              ? !fs::read_symlink(*entry, ignored).string().starts_with(shadow::kStub)
                              : entry->is_regular_file(ignored);
      if (is_new && !matches(relative, {"*.incomplete*", "*.partial", "*.lock"}) && cache.owns(relative, *entry))
        found.push_back(relative);
    }
    // Whoever finds a link or an index must find what it names.
    std::ranges::stable_sort(found, {}, [&](const fs::path& relative) {
      return matches(relative, {"*/refs/*", "*.json"}) + (fs::is_symlink(view / relative, error) ? 1 : 0);
    });
    for (const fs::path& relative : found) publish(view / relative, real / relative);
  }
}

}  // namespace misstep::engine::program

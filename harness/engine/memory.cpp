#include "harness/engine/memory.h"

#include <algorithm>
#include <filesystem>
#include <fstream>
#include <limits>
#include <stdexcept>
#include <string>

namespace misstep::engine {
namespace {

namespace fs = std::filesystem;

constexpr std::int64_t kKibibyte = 1024;
/// A twentieth is left alone, up to what a program can fill between two looks.
constexpr std::int64_t kReservedPart = 20;
constexpr std::int64_t kMostReservedBytes = std::int64_t{1} << 30;

/// From a file whose lines start with a name and a number. 0 if there is none.
std::int64_t figure_in(const fs::path& path, std::string_view name) {
  std::ifstream file(path);
  std::int64_t figure = 0;
  for (std::string word; file >> word >> figure; file.ignore(std::numeric_limits<std::streamsize>::max(), '\n')) {
    if (word == name) return figure;
  }
  return 0;
}

std::int64_t less_reserve(std::int64_t available, std::int64_t total) {
  return available - std::min(total / kReservedPart, kMostReservedBytes);
}

/// Under control groups of version 2, where each group up to the root may have a limit.
std::int64_t spare_in_groups() {
  constexpr std::string_view kUnified = "0::/";
  std::int64_t spare = INT64_MAX;
  std::ifstream groups("/proc/self/cgroup");
  std::string line;
  while (std::getline(groups, line) && !line.starts_with(kUnified)) {
  }
  for (fs::path group = line.substr(std::min(line.size(), kUnified.size()));; group = group.parent_path()) {
    const fs::path folder = "/sys/fs/cgroup" / group;
    std::int64_t limit = 0;
    std::int64_t used = 0;
    if (std::ifstream(folder / "memory.max") >> limit && std::ifstream(folder / "memory.current") >> used) {
      for (const char* reclaimable : {"active_file", "inactive_file", "slab_reclaimable"})
        used -= figure_in(folder / "memory.stat", reclaimable);
      spare = std::min(spare, less_reserve(limit - used, limit));
    }
    if (!group.has_relative_path()) return spare;
  }
}

}  // namespace

std::int64_t spare_memory_bytes() {
  const std::int64_t total = figure_in("/proc/meminfo", "MemTotal:") * kKibibyte;
  const std::int64_t available = figure_in("/proc/meminfo", "MemAvailable:") * kKibibyte;
  return std::min(less_reserve(available, total), spare_in_groups());
}

void require_spare_memory() {
  if (spare_memory_bytes() >= 0) return;
  throw std::runtime_error(
      "the machine was about to run out of memory, so misstep ended the run. Use fewer --jobs, or a smaller model or "
      "batch");
}

std::int64_t kills_for_memory() { return figure_in("/proc/vmstat", "oom_kill"); }

}  // namespace misstep::engine

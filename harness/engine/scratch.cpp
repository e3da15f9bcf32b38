#include "harness/engine/scratch.h"

#include <fmt/format.h>
#include <sys/stat.h>

#include <algorithm>
#include <mutex>
#include <stdexcept>

#include "harness/engine/child.h"
#include "harness/support/installation.h"
#include "harness/support/stopwatch.h"
#include "harness/support/text.h"

namespace misstep::engine {
namespace {

namespace fs = std::filesystem;

constexpr const char* kCapVariable = "MISSTEP_SCRATCH_MIB";
constexpr std::int64_t kMebibyte = 1 << 20;
constexpr double kMostMebibytes = 1e12;
/// With less than this, a write has failed or the next one will.
constexpr std::int64_t kLeastFreeBytes = 64 << 10;
/// The files are counted for at most one part in so many of the time.
constexpr double kRestPerCount = 50;
constexpr std::int64_t kBlockBytes = 512;  ///< The unit of `st_blocks`.

std::int64_t free_bytes(const fs::path& folder) { return static_cast<std::int64_t>(fs::space(folder).available); }

/// By default half of what is free, so that the machine's other programs can go on.
std::int64_t cap_for(const fs::path& folder) {
  const char* given = std::getenv(kCapVariable);
  if (given == nullptr) return free_bytes(folder) / 2;
  const auto mebibytes = parse_number(given);
  if (!mebibytes || !(*mebibytes > 0 && *mebibytes < kMostMebibytes))
    throw InputError({kCapVariable}, "expected a number of MiB above 0, and not " + in_quotes(given));
  return static_cast<std::int64_t>(*mebibytes * kMebibyte);
}

/// Runs change their folders meanwhile, so whatever has gone counts as nothing.
std::int64_t bytes_under(const fs::path& folder) {
  std::int64_t bytes = 0;
  std::error_code error;
  for (fs::directory_iterator entry(folder, error), end; !error && entry != end; entry.increment(error)) {
    struct stat status{};
    if (lstat(entry->path().c_str(), &status) != 0) continue;
    bytes += (status.st_blocks * kBlockBytes) + (S_ISDIR(status.st_mode) ? bytes_under(entry->path()) : 0);
  }
  return bytes;
}

class Scratch {
 public:
  static Scratch& shared() {
    static Scratch scratch;
    return scratch;
  }

  [[nodiscard]] const fs::path& root() const { return root_.path(); }

  void require_room(bool now) {
    const std::string place = root().parent_path().string();
    if (free_bytes(root()) < kLeastFreeBytes) {
      throw std::runtime_error(fmt::format(
          "the disk of misstep's scratch space, {}, is full. Set TMPDIR to a folder with more room", place));
    }
    const std::lock_guard lock(mutex_);
    if (now || since_count_.seconds() >= kRestPerCount * count_seconds_) {
      const Stopwatch counting;
      used_bytes_ = bytes_under(root());
      count_seconds_ = counting.seconds();
      since_count_ = {};
    }
    if (used_bytes_ <= cap_bytes_) return;
    throw std::runtime_error(fmt::format(
        "the script's files outgrew misstep's scratch space in {}, whose cap is {}. Use fewer --jobs, or set "
        "{} or TMPDIR",
        place, byte_size(cap_bytes_), kCapVariable));
  }

 private:
  TemporaryFolder root_;
  std::int64_t cap_bytes_ = cap_for(root_.path());
  Child sweeper_{{(installation_prefix() / "bin/misstep-reaper").string(), "sweep", root_.path().string()},
                 {},
                 {.output = "/dev/null"}};
  std::mutex mutex_;
  std::int64_t used_bytes_ = 0;
  Stopwatch since_count_;
  double count_seconds_ = 0;
};

}  // namespace

const fs::path& scratch_root() { return Scratch::shared().root(); }

void require_scratch_room(bool now) { Scratch::shared().require_room(now); }

}  // namespace misstep::engine

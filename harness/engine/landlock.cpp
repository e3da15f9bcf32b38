#include "harness/engine/landlock.h"

#include <fcntl.h>
#include <sys/prctl.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <cstdint>
#include <sstream>
#include <string>

namespace misstep::engine {
namespace {

// From linux/landlock.h, which the old headers that a portable build takes do not have.
constexpr long kCreateRuleset = 444;
constexpr long kAddRule = 445;
constexpr long kRestrictSelf = 446;
constexpr long kAskForVersion = 1;
constexpr long kPathBeneath = 1;
constexpr std::uint64_t kWriteFile = 1U << 1U;
constexpr std::uint64_t kChangeEntries = 0x3ff0;  ///< Removing, making each kind of entry, and moving between folders.
constexpr std::uint64_t kTruncate = 1U << 14U;
/// The first version forbids all moves between folders, which the file shadow cannot do without.
constexpr long kFirstWithMoves = 2;
constexpr long kFirstWithTruncate = 3;

struct [[gnu::packed]] PathBeneath {
  std::uint64_t allowed;
  std::int32_t descriptor;
};

long landlock_version() { return syscall(kCreateRuleset, nullptr, 0L, kAskForVersion); }

}  // namespace

bool has_landlock() { return landlock_version() >= kFirstWithMoves; }

bool deny_writes_outside(std::string_view folders) {
  if (!has_landlock()) return true;
  const std::uint64_t of_files = kWriteFile | (landlock_version() >= kFirstWithTruncate ? kTruncate : 0);
  const std::uint64_t all = of_files | kChangeEntries;
  const long rules = syscall(kCreateRuleset, &all, sizeof all, 0L);
  std::istringstream list{std::string(folders)};
  for (std::string folder; rules >= 0 && std::getline(list, folder, ':');) {
    // The kernel is asked directly, since the file shadow is loaded here too.
    const auto opened = static_cast<int>(syscall(SYS_openat, AT_FDCWD, folder.c_str(), O_PATH | O_CLOEXEC));
    struct stat status{};
    if (opened < 0 || fstat(opened, &status) != 0) continue;
    const PathBeneath rule{S_ISDIR(status.st_mode) ? all : of_files, opened};
    syscall(kAddRule, rules, kPathBeneath, &rule, 0L);
  }
  return rules >= 0 && prctl(PR_SET_NO_NEW_PRIVS, 1L, 0L, 0L, 0L) == 0 && syscall(kRestrictSelf, rules, 0L) == 0;
}

}  // namespace misstep::engine

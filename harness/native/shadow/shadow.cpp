#include "harness/native/shadow/shadow.h"

#include <dirent.h>
#include <sys/file.h>

#include <csignal>
#include <cstdio>

#include "harness/native/shadow/raw_renames.h"

namespace misstep::shadow {
namespace {

void set_times(const char* path, const struct stat& status) {
  const timespec times[] = {status.st_atim, status.st_mtim};
  sys(SYS_utimensat, AT_FDCWD, path, times, AT_SYMLINK_NOFOLLOW);
}

/// Scripts prune checkpoints by their age, which the file shadow's own bookkeeping must not change.
class KeptTimes {
 public:
  explicit KeptTimes(std::string_view folder) : folder_(folder), known_(status_of(folder_.c_str(), status_) == 0) {}
  ~KeptTimes() {
    if (known_) set_times(folder_.c_str(), status_);
  }

 private:
  Path folder_;
  struct stat status_;
  bool known_;
};

/// Stops at the first error that `visit` returns.
template <class Visit>
long for_each_name(const char* folder, Visit visit) {
  const Descriptor listing(folder, O_RDONLY | O_DIRECTORY);
  if (listing.number() < 0) return listing.number();
  alignas(dirent64) char entries[4096];
  for (;;) {
    const long size = sys(SYS_getdents64, listing.number(), entries, sizeof entries);
    if (size <= 0) return size;
    for (long at = 0; at < size;) {
      const auto* entry = reinterpret_cast<const dirent64*>(entries + at);
      at += entry->d_reclen;
      const std::string_view name = entry->d_name;
      if (name == "." || name == "..") continue;
      if (const long error = visit(name)) return error;
    }
  }
}

long make_link(const Path& target, const Path& link) {
  return sys(SYS_symlinkat, target.c_str(), AT_FDCWD, link.c_str());
}

long remove_entry(const Path& path, int flags = 0) { return sys(SYS_unlinkat, AT_FDCWD, path.c_str(), flags); }

long copy_folder(const Path& real, const Path& copy, mode_t mode) {
  if (const long error = sys(SYS_mkdirat, AT_FDCWD, copy.c_str(), S_IRWXU)) return error;
  const Path origin(kStub, real.text() == "/" ? "" : real.text());
  for (const char* mark : {kOrigin, kPartial}) {
    if (const long error = make_link(origin, Path(copy, "/", mark))) return error;
  }
  return sys(SYS_fchmodat, AT_FDCWD, copy.c_str(), mode | S_IRWXU);
}

long copy_file(const Path& real, const Path& copy, mode_t mode, bool with_content) {
  const Descriptor to(copy.c_str(), O_WRONLY | O_CREAT | O_EXCL, S_IRUSR | S_IWUSR);
  if (to.number() < 0) return to.number();
  if (with_content) {
    const Descriptor from(real.c_str(), O_RDONLY);
    long sent = from.number();
    if (sent < 0) return sent;
    do {
      sent = sys(SYS_sendfile, to.number(), from.number(), nullptr, 1L << 30);
    } while (sent > 0);
    if (sent < 0) return sent;
  }
  return sys(SYS_fchmod, to.number(), mode);
}

long copy_entry(const Path& real, const Path& copy, bool with_content) {
  struct stat status;
  if (const long error = status_of(real.c_str(), status)) return error;
  const mode_t mode = status.st_mode & ALLPERMS;
  long result = 0;
  if (S_ISDIR(status.st_mode)) {
    result = copy_folder(real, copy, mode);
  } else if (S_ISREG(status.st_mode)) {
    result = copy_file(real, copy, mode, with_content);
  } else if (S_ISLNK(status.st_mode)) {
    Path target;
    result = target.read_link(real.c_str());
    if (result == 0) result = make_link(target, copy);
  } else {
    result = sys(SYS_mknodat, AT_FDCWD, copy.c_str(), status.st_mode, status.st_rdev);
  }
  set_times(copy.c_str(), status);
  return result;
}

/// Clears what a killed process left half made.
void clear_draft(const Path& draft) {
  if (remove_entry(draft) != -EISDIR) return;
  for (const char* mark : {kOrigin, kPartial}) remove_entry(Path(draft, "/", mark));
  remove_entry(draft, AT_REMOVEDIR);
}

}  // namespace

Shadow::Shadow() : folder_(shadow_folder()) {
  // A signal handler that wrote a file would wait for this lock for ever.
  const uint64_t all = ~uint64_t{0};
  sys(SYS_rt_sigprocmask, SIG_BLOCK, &all, &signals_, sizeof all);
  sys(SYS_mkdirat, AT_FDCWD, folder_.c_str(), S_IRWXU);
  lock_ = sys(SYS_openat, AT_FDCWD, Path(folder_, "/lock").c_str(), O_RDWR | O_CREAT | O_CLOEXEC, S_IRUSR | S_IWUSR);
  if (lock_ >= 0) sys(SYS_flock, lock_, LOCK_EX);
}

Shadow::~Shadow() {
  if (lock_ >= 0) {
    // Closing would not unlock it if another thread has forked meanwhile.
    sys(SYS_flock, lock_, LOCK_UN);
    sys(SYS_close, lock_);
  }
  sys(SYS_rt_sigprocmask, SIG_SETMASK, &signals_, nullptr, sizeof signals_);
}

long Shadow::put_copy(Place& place, bool with_content) {
  if (lock_ < 0) return lock_;
  const Path draft(folder_, "/draft");
  const Path slot(folder_, kTree, place.view);
  const KeptTimes times(slot.folder());
  clear_draft(draft);
  if (const long error = copy_entry(place.actual, draft, with_content)) return error;
  long result = rename_entry(AT_FDCWD, draft.c_str(), AT_FDCWD, slot.c_str(), 0);
  // A folder cannot replace its stub, but most file systems can swap the two.
  if (result == -ENOTDIR) result = rename_entry(AT_FDCWD, draft.c_str(), AT_FDCWD, slot.c_str(), RENAME_EXCHANGE);
  if (result == -EINVAL || result == -ENOSYS) {
    remove_entry(slot);
    result = rename_entry(AT_FDCWD, draft.c_str(), AT_FDCWD, slot.c_str(), 0);
  }
  if (result < 0) return result;
  place.actual.assign(slot.text());
  place.kind = Place::Kind::kShadow;
  return 0;
}

long Shadow::make_room(Place& place) {
  if (!place.is_real()) return 0;
  Place above;
  const std::string_view view = place.view.text();
  for (size_t slash = view.find('/'); slash != std::string_view::npos; slash = view.find('/', slash + 1)) {
    if (const long error = resolve(AT_FDCWD, Path(before(view, slash + 1)).c_str(), false, above)) {
      return error;
    }
    if (const long error = above.is_real() ? put_copy(above, false) : 0) return error;
  }
  place.actual.assign(folder_.text());
  place.actual.append(kTree);
  place.actual.append(place.view);
  place.kind = Place::Kind::kShadow;
  return place.actual.too_long() ? -ENAMETOOLONG : 0;
}

long Shadow::copy_up(Place& place, bool with_content) {
  if (!place.exists()) return -ENOENT;
  if (!place.is_real()) return 0;
  const Path real(place.actual.text());
  if (const long error = make_room(place)) return error;
  place.actual.assign(real.text());
  place.kind = Place::Kind::kReal;
  return put_copy(place, with_content);
}

long Shadow::detach(Place& place) {
  if (!place.exists()) return -ENOENT;
  if (place.is_exempt()) return 0;
  if (place.view.size() == 0) return -EBUSY;
  if (const long error = place.is_folder() ? copy_up(place) : make_room(place)) return error;
  Path hidden;
  if (!read_origin(AT_FDCWD, place.actual.folder(), hidden)) return 0;
  hidden.append(place.view.last());
  return present(hidden.c_str()) ? complete(place.actual.folder()) : 0;
}

long Shadow::complete(std::string_view folder) {
  const Path partial(folder, "/", kPartial);
  Path origin;
  if (!present(partial.c_str()) || !read_origin(AT_FDCWD, folder, origin)) return 0;
  const KeptTimes times(folder);
  origin.append("/");
  const long result = for_each_name(origin.c_str(), [&](std::string_view name) {
    const long made = make_link(Path(kStub, origin, name), Path(folder, "/", name));
    return made == -EEXIST ? 0 : made;
  });
  return result < 0 && result != -ENOENT ? result : remove_entry(partial);
}

long Shadow::vacate(Place& place) {
  if (place.is_exempt()) return 0;
  if (const long error = copy_up(place)) return error;
  if (const long error = complete(place.actual.text())) return error;
  const auto refuse = [](std::string_view name) { return name == kOrigin ? 0L : -ENOTEMPTY; };
  if (const long error = for_each_name(place.actual.c_str(), refuse)) return error;
  remove_entry(Path(place.actual, "/", kOrigin));
  return 0;
}

}  // namespace misstep::shadow

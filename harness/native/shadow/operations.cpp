#include "harness/native/shadow/operations.h"

#include <cstdio>

#include "harness/native/shadow/raw_renames.h"

namespace misstep::shadow {
namespace {

enum class Opening { kAsItIs, kNewName, kCopy };

Opening opening_of(const Place& place, int flags) {
  if (!place.is_real()) return Opening::kAsItIs;
  if (!place.exists()) return (flags & O_CREAT) != 0 ? Opening::kNewName : Opening::kAsItIs;
  if (place.is_folder()) {
    // Paths relative to a descriptor are found by its name, which a folder that has moved must not give as the old one.
    const bool moved = place.view.size() > 0 && place.view.text() != place.actual.text();
    return moved || (flags & O_TMPFILE) == O_TMPFILE ? Opening::kCopy : Opening::kAsItIs;
  }
  const bool writes = (flags & O_ACCMODE) != O_RDONLY || (flags & O_TRUNC) != 0;
  return writes && place.type == S_IFREG ? Opening::kCopy : Opening::kAsItIs;
}

long resolve_for_open(int folder, const char* path, int flags, Place& place) {
  const bool exclusive = (flags & O_CREAT) != 0 && (flags & O_EXCL) != 0;
  if (const long error = resolve(folder, path, (flags & O_NOFOLLOW) == 0 && !exclusive, place)) return error;
  if (place.exists()) return exclusive ? -EEXIST : 0;
  return (flags & O_CREAT) != 0 ? 0 : -ENOENT;
}

long prepare_replacing(Shadow& shadow, const Place& source, Place& target) {
  if (target.exists() && source.is_folder() != target.is_folder()) return source.is_folder() ? -ENOTDIR : -EISDIR;
  if (target.view.text().starts_with(Path(source.view, "/").text())) return -EINVAL;
  return target.is_folder() ? shadow.vacate(target) : shadow.make_room(target);
}

}  // namespace

bool needs_copy(int descriptor, Path& view) {
  if (shadow_folder() == nullptr || (sys(SYS_fcntl, descriptor, F_GETFL) & O_ACCMODE) != O_RDONLY) return false;
  struct stat status;
  if (sys(SYS_fstat, descriptor, &status) < 0 || status.st_nlink == 0) return false;
  if (!S_ISREG(status.st_mode) && !S_ISDIR(status.st_mode)) return false;
  return view.read_link(Path("/proc/self/fd/", descriptor).c_str()) == 0 && view_of_actual(view.text()) == view.text();
}

long prepare_open(int folder, const char* path, int flags, Place& place) {
  if (const long error = resolve_for_open(folder, path, flags, place)) return error;
  if (opening_of(place, flags) == Opening::kAsItIs) return 0;
  Shadow shadow;
  if (const long error = resolve_for_open(folder, path, flags, place)) return error;
  const Opening opening = opening_of(place, flags);
  if (opening == Opening::kAsItIs) return 0;
  if (opening == Opening::kNewName) return shadow.make_room(place);
  if (const long refused = place.is_folder() ? 0 : sys(SYS_faccessat, AT_FDCWD, place.actual.c_str(), W_OK)) {
    return refused;
  }
  return shadow.copy_up(place, (flags & O_TRUNC) == 0);
}

long prepare_listing(int folder, const char* path, Place& place) {
  if (const long error = prepare_open(folder, path, O_RDONLY, place)) return error;
  if (place.kind != Place::Kind::kShadow || !present(Path(place.actual, "/", kPartial).c_str())) return 0;
  return Shadow().complete(place.actual.text());
}

long prepare_entering(const char* path, Place& place) {
  if (const long error = prepare_open(AT_FDCWD, path, O_RDONLY, place)) return error;
  Path origin;
  if (read_origin(AT_FDCWD, place.actual.text(), origin) && origin.text() == place.view.text()) {
    place.actual.assign(origin.size() > 0 ? origin.text() : "/");
  }
  return 0;
}

long open_at(int folder, const char* path, int flags, mode_t mode) {
  if (!is_shadowed(path)) return sys(SYS_openat, folder, path, flags, mode);
  Place place;
  if (const long error = prepare_open(folder, path, flags, place)) return error;
  return sys(SYS_openat, AT_FDCWD, place.actual.c_str(), flags, mode);
}

long unlink_at(int folder, const char* path, int flags) {
  if (!is_shadowed(path)) return sys(SYS_unlinkat, folder, path, flags);
  Shadow shadow;
  Place place;
  if (const long error = resolve(folder, path, false, place)) return error;
  const bool wants_folder = (flags & AT_REMOVEDIR) != 0;
  if (place.exists() && place.is_folder() != wants_folder) return wants_folder ? -ENOTDIR : -EISDIR;
  if (const long error = shadow.detach(place)) return error;
  if (const long error = wants_folder ? shadow.vacate(place) : 0) return error;
  return sys(SYS_unlinkat, AT_FDCWD, place.actual.c_str(), flags);
}

long link_at(int from_folder, const char* from, int to_folder, const char* to, int flags) {
  if (!is_shadowed(to) || from == nullptr) return sys(SYS_linkat, from_folder, from, to_folder, to, flags);
  Shadow shadow;
  Place source;
  Place target;
  const bool follow = (flags & AT_SYMLINK_FOLLOW) != 0;
  if (const long error = *from != 0 ? resolve(from_folder, from, follow, source) : 0) return error;
  if (const long error = resolve(to_folder, to, false, target)) return error;
  if (target.exists()) return -EEXIST;
  if (const long error = *from != 0 ? shadow.copy_up(source) : 0) return error;
  if (const long error = shadow.make_room(target)) return error;
  return sys(SYS_linkat, from_folder, source.actual.c_str(), AT_FDCWD, target.actual.c_str(), flags);
}

long rename_at(int from_folder, const char* from, int to_folder, const char* to, unsigned flags) {
  if (!is_shadowed(from) || !is_shadowed(to)) return rename_entry(from_folder, from, to_folder, to, flags);
  Shadow shadow;
  Place source;
  Place target;
  if (const long error = resolve(from_folder, from, false, source)) return error;
  if (const long error = resolve(to_folder, to, false, target)) return error;
  if (!source.exists()) return -ENOENT;
  if (target.exists() && (flags & RENAME_NOREPLACE) != 0) return -EEXIST;
  if (source.view.text() == target.view.text()) return 0;

  const bool swaps = (flags & RENAME_EXCHANGE) != 0;
  if (source.is_exempt() != target.is_exempt()) {
    // Stubs mean nothing outside the shadow. Callers answer EXDEV by copying.
    if (swaps || (target.is_exempt() && source.is_folder())) return -EXDEV;
    if (const long error = shadow.copy_up(source)) return error;
  }
  if (const long error = swaps ? shadow.detach(target) : prepare_replacing(shadow, source, target)) return error;
  if (const long error = shadow.detach(source)) return error;
  return rename_entry(AT_FDCWD, source.actual.c_str(), AT_FDCWD, target.actual.c_str(), flags);
}

}  // namespace misstep::shadow

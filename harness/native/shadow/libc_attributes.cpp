// Reading and changing the status, mode, owner, times and extended attributes of an entry.

#include <sys/sysmacros.h>
#include <sys/time.h>
#include <utime.h>

#include "harness/native/shadow/interpose.h"

namespace misstep::shadow {
namespace {

/// A folder keeps its identity when it moves into the shadow, since `rm -r` and `shutil.rmtree` check that it has.
bool status_of_origin(int folder, const char* path, struct stat& status) {
  Path origin;
  if (shadow_folder() == nullptr || !read_origin(folder, path != nullptr && *path != 0 ? path : ".", origin))
    return false;
  origin.append("/");
  // `find` takes the number of links for that of the subfolders unless it is 1, and stubs do not count.
  const bool known = status_of(origin.c_str(), status) == 0;
  status.st_nlink = 1;
  return known;
}

long keep_identity(long result, int folder, const char* path, struct stat* status) {
  struct stat origin;
  if (result == 0 && S_ISDIR(status->st_mode) && status_of_origin(folder, path, origin)) {
    status->st_dev = origin.st_dev;
    status->st_ino = origin.st_ino;
    status->st_nlink = origin.st_nlink;
  }
  return result;
}

/// With AT_EMPTY_PATH, a call on a path is one on the descriptor.
template <class Call>
int change_attribute(int folder, const char* path, int flags, Call call) {
  if (path != nullptr && (*path != 0 || (flags & AT_EMPTY_PATH) == 0)) {
    return finish(change_at(folder, path, follows(flags), call));
  }
  if (folder == AT_FDCWD && path != nullptr) return finish(change_at(folder, ".", true, call));
  return finish(change_open(folder, [&](int descriptor) { return call(descriptor, path); }));
}

template <class... Rest>
int look_by_path(long number, const char* path, bool follow, Rest... rest) {
  return finish(look_at(AT_FDCWD, path, follow, [&](int, const char* actual) { return sys(number, actual, rest...); }));
}

template <class... Rest>
int change_by_path(long number, const char* path, bool follow, Rest... rest) {
  return finish(
      change_at(AT_FDCWD, path, follow, [&](int, const char* actual) { return sys(number, actual, rest...); }));
}

template <class... Rest>
int change_by_descriptor(long number, int descriptor, Rest... rest) {
  return finish(change_open(descriptor, [&](int actual) { return sys(number, actual, rest...); }));
}

int set_microseconds(int folder, const char* path, const timeval* times, int flags) {
  timespec exact[2] = {};
  for (int i = 0; times != nullptr && i < 2; ++i) exact[i] = {times[i].tv_sec, times[i].tv_usec * 1000};
  return change_attribute(folder, path, flags, [&](int at, const char* actual) {
    return sys(SYS_utimensat, at, actual, times != nullptr ? exact : nullptr, flags);
  });
}

}  // namespace

MISSTEP_REPLACE(int, fstatat, int folder, const char* path, struct stat* status, int flags) {
  return finish(look_at(folder, path, follows(flags), [&](int at, const char* actual) {
    return keep_identity(sys(SYS_newfstatat, at, actual, status, flags), at, actual, status);
  }));
}
MISSTEP_REPLACE(int, stat, const char* path, struct stat* status) {
  return shadowed_fstatat(AT_FDCWD, path, status, 0);
}
MISSTEP_REPLACE(int, lstat, const char* path, struct stat* status) {
  return shadowed_fstatat(AT_FDCWD, path, status, AT_SYMLINK_NOFOLLOW);
}
MISSTEP_REPLACE(int, fstat, int descriptor, struct stat* status) {
  return finish(keep_identity(sys(SYS_fstat, descriptor, status), descriptor, "", status));
}
MISSTEP_ALIAS(fstatat64, fstatat);
MISSTEP_ALIAS(stat64, stat);
MISSTEP_ALIAS(lstat64, lstat);
MISSTEP_ALIAS(fstat64, fstat);

// What programs built before glibc 2.33 call, which includes conda's and most wheels.
MISSTEP_REPLACE(int, __fxstatat, int, int folder, const char* path, struct stat* status, int flags) {
  return shadowed_fstatat(folder, path, status, flags);
}
MISSTEP_REPLACE(int, __xstat, int, const char* path, struct stat* status) { return shadowed_stat(path, status); }
MISSTEP_REPLACE(int, __lxstat, int, const char* path, struct stat* status) { return shadowed_lstat(path, status); }
MISSTEP_REPLACE(int, __fxstat, int, int descriptor, struct stat* status) { return shadowed_fstat(descriptor, status); }
MISSTEP_ALIAS(__fxstatat64, __fxstatat);
MISSTEP_ALIAS(__xstat64, __xstat);
MISSTEP_ALIAS(__lxstat64, __lxstat);
MISSTEP_ALIAS(__fxstat64, __fxstat);

MISSTEP_REPLACE(int, statx, int folder, const char* path, int flags, unsigned mask, struct statx* status) {
  return finish(look_at(folder, path, follows(flags), [&](int at, const char* actual) {
    const long result = sys(SYS_statx, at, actual, flags, mask, status);
    struct stat origin;
    if (result == 0 && S_ISDIR(status->stx_mode) && status_of_origin(at, actual, origin)) {
      status->stx_dev_major = major(origin.st_dev);
      status->stx_dev_minor = minor(origin.st_dev);
      status->stx_ino = origin.st_ino;
      status->stx_nlink = origin.st_nlink;
    }
    return result;
  }));
}

MISSTEP_REPLACE(int, statfs, const char* path, void* status) { return look_by_path(SYS_statfs, path, true, status); }
MISSTEP_REPLACE(int, statvfs, const char* path, void* status) {
  return finish(look_at(AT_FDCWD, path, true,
                        [&](int, const char* actual) { return result_of(MISSTEP_NEXT(statvfs)(actual, status)); }));
}
MISSTEP_ALIAS(statfs64, statfs);
MISSTEP_ALIAS(statvfs64, statvfs);
MISSTEP_REPLACE(long, pathconf, const char* path, int name) {
  Place place;
  const bool found = is_shadowed(path) && resolve(AT_FDCWD, path, true, place) == 0;
  return MISSTEP_NEXT(pathconf)(found ? place.actual.c_str() : path, name);
}

MISSTEP_REPLACE(int, faccessat, int folder, const char* path, int mode, int flags) {
  return finish(look_at(folder, path, follows(flags), [&](int at, const char* actual) {
    return flags == 0 ? sys(SYS_faccessat, at, actual, mode)
                      : result_of(MISSTEP_NEXT(faccessat)(at, actual, mode, flags));
  }));
}
MISSTEP_REPLACE(int, access, const char* path, int mode) { return shadowed_faccessat(AT_FDCWD, path, mode, 0); }
MISSTEP_REPLACE(int, eaccess, const char* path, int mode) {
  return shadowed_faccessat(AT_FDCWD, path, mode, AT_EACCESS);
}
MISSTEP_ALIAS(euidaccess, eaccess);

MISSTEP_REPLACE(int, fchmodat, int folder, const char* path, mode_t mode, int flags) {
  return change_attribute(folder, path, flags, [&](int at, const char* actual) {
    return result_of(MISSTEP_NEXT(fchmodat)(at, actual, mode, flags));
  });
}
MISSTEP_REPLACE(int, chmod, const char* path, mode_t mode) { return shadowed_fchmodat(AT_FDCWD, path, mode, 0); }
MISSTEP_REPLACE(int, lchmod, const char* path, mode_t mode) {
  return shadowed_fchmodat(AT_FDCWD, path, mode, AT_SYMLINK_NOFOLLOW);
}
MISSTEP_REPLACE(int, fchmod, int descriptor, mode_t mode) { return change_by_descriptor(SYS_fchmod, descriptor, mode); }

MISSTEP_REPLACE(int, fchownat, int folder, const char* path, uid_t user, gid_t group, int flags) {
  return change_attribute(folder, path, flags, [&](int at, const char* actual) {
    return sys(SYS_fchownat, at, actual, user, group, flags);
  });
}
MISSTEP_REPLACE(int, chown, const char* path, uid_t user, gid_t group) {
  return shadowed_fchownat(AT_FDCWD, path, user, group, 0);
}
MISSTEP_REPLACE(int, lchown, const char* path, uid_t user, gid_t group) {
  return shadowed_fchownat(AT_FDCWD, path, user, group, AT_SYMLINK_NOFOLLOW);
}
MISSTEP_REPLACE(int, fchown, int descriptor, uid_t user, gid_t group) {
  return change_by_descriptor(SYS_fchown, descriptor, user, group);
}

MISSTEP_REPLACE(int, utimensat, int folder, const char* path, const timespec* times, int flags) {
  return change_attribute(folder, path, flags,
                          [&](int at, const char* actual) { return sys(SYS_utimensat, at, actual, times, flags); });
}
MISSTEP_REPLACE(int, futimens, int descriptor, const timespec* times) {
  return shadowed_utimensat(descriptor, nullptr, times, 0);
}
MISSTEP_REPLACE(int, futimesat, int folder, const char* path, const timeval* times) {
  return set_microseconds(folder, path, times, 0);
}
MISSTEP_REPLACE(int, utimes, const char* path, const timeval* times) {
  return set_microseconds(AT_FDCWD, path, times, 0);
}
MISSTEP_REPLACE(int, lutimes, const char* path, const timeval* times) {
  return set_microseconds(AT_FDCWD, path, times, AT_SYMLINK_NOFOLLOW);
}
MISSTEP_REPLACE(int, futimes, int descriptor, const timeval* times) {
  return set_microseconds(descriptor, nullptr, times, 0);
}
MISSTEP_REPLACE(int, utime, const char* path, const utimbuf* seconds) {
  if (seconds == nullptr) return shadowed_utimes(path, nullptr);
  const timeval times[] = {{seconds->actime, 0}, {seconds->modtime, 0}};
  return shadowed_utimes(path, times);
}

MISSTEP_REPLACE(ssize_t, getxattr, const char* path, const char* name, void* value, size_t size) {
  return look_by_path(SYS_getxattr, path, true, name, value, size);
}
MISSTEP_REPLACE(ssize_t, lgetxattr, const char* path, const char* name, void* value, size_t size) {
  return look_by_path(SYS_lgetxattr, path, false, name, value, size);
}
MISSTEP_REPLACE(ssize_t, listxattr, const char* path, char* names, size_t size) {
  return look_by_path(SYS_listxattr, path, true, names, size);
}
MISSTEP_REPLACE(ssize_t, llistxattr, const char* path, char* names, size_t size) {
  return look_by_path(SYS_llistxattr, path, false, names, size);
}
MISSTEP_REPLACE(int, setxattr, const char* path, const char* name, const void* value, size_t size, int flags) {
  return change_by_path(SYS_setxattr, path, true, name, value, size, flags);
}
MISSTEP_REPLACE(int, lsetxattr, const char* path, const char* name, const void* value, size_t size, int flags) {
  return change_by_path(SYS_lsetxattr, path, false, name, value, size, flags);
}
MISSTEP_REPLACE(int, fsetxattr, int descriptor, const char* name, const void* value, size_t size, int flags) {
  return change_by_descriptor(SYS_fsetxattr, descriptor, name, value, size, flags);
}
MISSTEP_REPLACE(int, removexattr, const char* path, const char* name) {
  return change_by_path(SYS_removexattr, path, true, name);
}
MISSTEP_REPLACE(int, lremovexattr, const char* path, const char* name) {
  return change_by_path(SYS_lremovexattr, path, false, name);
}
MISSTEP_REPLACE(int, fremovexattr, int descriptor, const char* name) {
  return change_by_descriptor(SYS_fremovexattr, descriptor, name);
}

}  // namespace misstep::shadow

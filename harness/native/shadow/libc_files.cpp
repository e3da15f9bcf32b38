// Opening, making, renaming and removing. The C library's calls among its own functions cannot be replaced, so each
// public function that takes a path has to be.

#include <cstdint>
#include <cstdio>

#include "harness/native/shadow/interpose.h"

namespace misstep::shadow {
namespace {

int flags_of_mode(std::string_view mode) {
  mode = take_until(mode, ',');
  const auto has = [&](char letter) { return mode.find(letter) != std::string_view::npos; };
  return (has('+') ? O_RDWR : (has('r') ? O_RDONLY : O_WRONLY)) | (has('r') ? 0 : O_CREAT) | (has('w') ? O_TRUNC : 0) |
         (has('x') ? O_EXCL : 0);
}

/// Fills the six X of a template until `make` finds the name free.
template <class Make>
long make_unique(char* name, int suffix, Make make) {
  constexpr std::string_view kLetters = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789";
  const long start = static_cast<long>(std::strlen(name)) - suffix - 6;
  if (suffix < 0 || start < 0 || std::strncmp(name + start, "XXXXXX", 6) != 0) return -EINVAL;
  for (int attempt = 0; attempt < TMP_MAX; ++attempt) {
    uint64_t random = attempt;
    sys(SYS_getrandom, &random, sizeof random, 0);
    for (int i = 0; i < 6; ++i, random /= kLetters.size()) name[start + i] = kLetters[random % kLetters.size()];
    if (const long result = make(); result != -EEXIST) return result;
  }
  return -EEXIST;
}

}  // namespace

// On both supported machines a variadic integer arrives where a named one would.
MISSTEP_REPLACE(int, openat, int folder, const char* path, int flags, mode_t mode) {
  return finish(open_at(folder, path, flags, mode));
}
MISSTEP_REPLACE(int, open, const char* path, int flags, mode_t mode) {
  return shadowed_openat(AT_FDCWD, path, flags, mode);
}
MISSTEP_REPLACE(int, __open_2, const char* path, int flags) { return shadowed_open(path, flags, 0); }
MISSTEP_REPLACE(int, __openat_2, int folder, const char* path, int flags) {
  return shadowed_openat(folder, path, flags, 0);
}
MISSTEP_REPLACE(int, creat, const char* path, mode_t mode) {
  return shadowed_open(path, O_WRONLY | O_CREAT | O_TRUNC, mode);
}
MISSTEP_ALIAS(open64, open);
MISSTEP_ALIAS(openat64, openat);
MISSTEP_ALIAS(__open64_2, __open_2);
MISSTEP_ALIAS(__openat64_2, __openat_2);
MISSTEP_ALIAS(creat64, creat);

MISSTEP_REPLACE(FILE*, fopen, const char* path, const char* mode) {
  if (!is_shadowed(path)) return MISSTEP_NEXT(fopen)(path, mode);
  Place place;
  if (const long error = prepare_open(AT_FDCWD, path, flags_of_mode(mode), place)) return fail_with(error);
  return MISSTEP_NEXT(fopen)(place.actual.c_str(), mode);
}
MISSTEP_REPLACE(FILE*, freopen, const char* path, const char* mode, FILE* stream) {
  Path view;
  if (path == nullptr && needs_copy(fileno(stream), view)) path = view.c_str();
  if (!is_shadowed(path)) return MISSTEP_NEXT(freopen)(path, mode, stream);
  Place place;
  if (const long error = prepare_open(AT_FDCWD, path, flags_of_mode(mode), place)) return fail_with(error);
  return MISSTEP_NEXT(freopen)(place.actual.c_str(), mode, stream);
}
MISSTEP_ALIAS(fopen64, fopen);
MISSTEP_ALIAS(freopen64, freopen);

MISSTEP_REPLACE(int, truncate, const char* path, off_t size) {
  return finish(
      change_at(AT_FDCWD, path, true, [&](int, const char* actual) { return sys(SYS_truncate, actual, size); }));
}
MISSTEP_ALIAS(truncate64, truncate);

MISSTEP_REPLACE(int, mkdirat, int folder, const char* path, mode_t mode) {
  return finish(
      create_at(folder, path, [&](int at, const char* actual) { return sys(SYS_mkdirat, at, actual, mode); }));
}
MISSTEP_REPLACE(int, mkdir, const char* path, mode_t mode) { return shadowed_mkdirat(AT_FDCWD, path, mode); }

MISSTEP_REPLACE(int, mknodat, int folder, const char* path, mode_t mode, dev_t device) {
  return finish(
      create_at(folder, path, [&](int at, const char* actual) { return sys(SYS_mknodat, at, actual, mode, device); }));
}
MISSTEP_REPLACE(int, mknod, const char* path, mode_t mode, dev_t device) {
  return shadowed_mknodat(AT_FDCWD, path, mode, device);
}
MISSTEP_REPLACE(int, __xmknod, int, const char* path, mode_t mode, dev_t* device) {
  return shadowed_mknod(path, mode, *device);
}
MISSTEP_REPLACE(int, __xmknodat, int, int folder, const char* path, mode_t mode, dev_t* device) {
  return shadowed_mknodat(folder, path, mode, *device);
}
MISSTEP_REPLACE(int, mkfifoat, int folder, const char* path, mode_t mode) {
  return shadowed_mknodat(folder, path, mode | S_IFIFO, 0);
}
MISSTEP_REPLACE(int, mkfifo, const char* path, mode_t mode) { return shadowed_mkfifoat(AT_FDCWD, path, mode); }

MISSTEP_REPLACE(int, symlinkat, const char* target, int folder, const char* path) {
  return finish(
      create_at(folder, path, [&](int at, const char* actual) { return sys(SYS_symlinkat, target, at, actual); }));
}
MISSTEP_REPLACE(int, symlink, const char* target, const char* path) {
  return shadowed_symlinkat(target, AT_FDCWD, path);
}

MISSTEP_REPLACE(int, linkat, int from_folder, const char* from, int to_folder, const char* to, int flags) {
  return finish(link_at(from_folder, from, to_folder, to, flags));
}
MISSTEP_REPLACE(int, link, const char* from, const char* to) {
  return shadowed_linkat(AT_FDCWD, from, AT_FDCWD, to, 0);
}

MISSTEP_REPLACE(int, renameat2, int from_folder, const char* from, int to_folder, const char* to, unsigned flags) {
  return finish(rename_at(from_folder, from, to_folder, to, flags));
}
MISSTEP_REPLACE(int, renameat, int from_folder, const char* from, int to_folder, const char* to) {
  return shadowed_renameat2(from_folder, from, to_folder, to, 0);
}
MISSTEP_REPLACE(int, rename, const char* from, const char* to) {
  return shadowed_renameat(AT_FDCWD, from, AT_FDCWD, to);
}

MISSTEP_REPLACE(int, unlinkat, int folder, const char* path, int flags) {
  return finish(unlink_at(folder, path, flags));
}
MISSTEP_REPLACE(int, unlink, const char* path) { return shadowed_unlinkat(AT_FDCWD, path, 0); }
MISSTEP_REPLACE(int, rmdir, const char* path) { return shadowed_unlinkat(AT_FDCWD, path, AT_REMOVEDIR); }
MISSTEP_REPLACE(int, remove, const char* path) {
  const long result = unlink_at(AT_FDCWD, path, 0);
  return result == -EISDIR ? shadowed_rmdir(path) : finish(result);
}

MISSTEP_REPLACE(int, mkostemps, char* name, int suffix, int flags) {
  flags = (flags & ~O_ACCMODE) | O_RDWR | O_CREAT | O_EXCL;
  return finish(make_unique(name, suffix, [&] { return open_at(AT_FDCWD, name, flags, S_IRUSR | S_IWUSR); }));
}
MISSTEP_REPLACE(int, mkostemp, char* name, int flags) { return shadowed_mkostemps(name, 0, flags); }
MISSTEP_REPLACE(int, mkstemps, char* name, int suffix) { return shadowed_mkostemps(name, suffix, 0); }
MISSTEP_REPLACE(int, mkstemp, char* name) { return shadowed_mkostemps(name, 0, 0); }
MISSTEP_REPLACE(char*, mkdtemp, char* name) {
  return finish(make_unique(name, 0, [&] { return result_of(shadowed_mkdir(name, S_IRWXU)); })) < 0 ? nullptr : name;
}
MISSTEP_ALIAS(mkostemps64, mkostemps);
MISSTEP_ALIAS(mkostemp64, mkostemp);
MISSTEP_ALIAS(mkstemps64, mkstemps);
MISSTEP_ALIAS(mkstemp64, mkstemp);

}  // namespace misstep::shadow

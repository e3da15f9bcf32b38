// Listing folders, and the calls that tell a process where it is.

#include <dirent.h>
#include <glob.h>

#include <cstddef>
#include <cstdlib>

#include "harness/native/shadow/interpose.h"

namespace misstep::shadow {

MISSTEP_REPLACE(DIR*, opendir, const char* path) {
  if (!is_shadowed(path)) return MISSTEP_NEXT(opendir)(path);
  Place place;
  if (const long error = prepare_listing(AT_FDCWD, path, place)) return fail_with(error);
  return MISSTEP_NEXT(opendir)(place.actual.c_str());
}

MISSTEP_REPLACE(DIR*, fdopendir, int descriptor) {
  Place place;
  Path opened;
  // The folder may have moved into the shadow since it was opened.
  if (is_shadowed(".") && prepare_listing(descriptor, ".", place) == 0 && place.kind == Place::Kind::kShadow &&
      needs_copy(descriptor, opened)) {
    const Descriptor current(place.actual.c_str(), O_RDONLY | O_DIRECTORY);
    sys(SYS_dup3, current.number(), descriptor, O_CLOEXEC);
  }
  return MISSTEP_NEXT(fdopendir)(descriptor);
}

MISSTEP_REPLACE(dirent*, readdir, DIR* listing) {
  for (;;) {
    dirent* entry = MISSTEP_NEXT(readdir)(listing);
    if (entry == nullptr || (entry->d_type != DT_LNK && entry->d_type != DT_UNKNOWN) || !is_shadowed(".")) return entry;
    // It may be a stub. The caller then asks lstat.
    entry->d_type = DT_UNKNOWN;
    if (std::strcmp(entry->d_name, kOrigin) != 0) return entry;
  }
}
MISSTEP_REPLACE(int, readdir_r, DIR* listing, dirent* entry, dirent** result) {
  errno = 0;
  const dirent* next = shadowed_readdir(listing);
  *result = next != nullptr ? entry : nullptr;
  if (next == nullptr) return errno;
  std::memcpy(entry, next, offsetof(dirent, d_name) + std::strlen(next->d_name) + 1);
  return 0;
}
MISSTEP_ALIAS(readdir64, readdir);
MISSTEP_ALIAS(readdir64_r, readdir_r);

MISSTEP_REPLACE(int, scandir, const char* path, dirent*** found, int (*wanted)(const dirent*), void* order) {
  if (!is_shadowed(path)) return MISSTEP_NEXT(scandir)(path, found, wanted, order);
  Place place;
  if (const long error = prepare_listing(AT_FDCWD, path, place)) return finish(error);
  const int count = MISSTEP_NEXT(scandir)(place.actual.c_str(), found, nullptr, order);
  int kept = 0;
  for (int i = 0; i < count; ++i) {
    dirent* entry = (*found)[i];
    if (entry->d_type == DT_LNK) entry->d_type = DT_UNKNOWN;
    if (std::strcmp(entry->d_name, kOrigin) != 0 && (wanted == nullptr || wanted(entry) != 0)) {
      (*found)[kept++] = entry;
    } else {
      std::free(entry);
    }
  }
  return count < 0 ? count : kept;
}
MISSTEP_ALIAS(scandir64, scandir);

MISSTEP_REPLACE(int, glob, const char* pattern, int flags, void* on_error, glob_t* found) {
  if (is_shadowed(pattern) && (flags & GLOB_ALTDIRFUNC) == 0) {
    flags |= GLOB_ALTDIRFUNC;
    found->gl_opendir = [](const char* path) -> void* { return shadowed_opendir(path); };
    found->gl_readdir = [](void* listing) { return shadowed_readdir(static_cast<DIR*>(listing)); };
    found->gl_closedir = [](void* listing) { closedir(static_cast<DIR*>(listing)); };
    found->gl_stat = reinterpret_cast<decltype(found->gl_stat)>(dlsym(RTLD_DEFAULT, "stat"));
    found->gl_lstat = reinterpret_cast<decltype(found->gl_lstat)>(dlsym(RTLD_DEFAULT, "lstat"));
  }
  return MISSTEP_NEXT(glob)(pattern, flags, on_error, found);
}
MISSTEP_ALIAS(glob64, glob);

MISSTEP_REPLACE(int, chdir, const char* path) {
  if (!is_shadowed(path)) return finish(sys(SYS_chdir, path));
  Place place;
  if (const long error = prepare_entering(path, place)) return finish(error);
  return finish(sys(SYS_chdir, place.actual.c_str()));
}

MISSTEP_REPLACE(char*, getcwd, char* buffer, size_t size) {
  if (!is_shadowed(".")) return MISSTEP_NEXT(getcwd)(buffer, size);
  Path view;
  if (const long error = view_of_descriptor(AT_FDCWD, view)) return fail_with(error);
  if (buffer == nullptr && size == 0) size = view.size() + 1;
  if (size <= view.size()) return fail_with(-ERANGE);
  if (buffer == nullptr) buffer = static_cast<char*>(std::malloc(size));
  return buffer != nullptr ? static_cast<char*>(std::memcpy(buffer, view.c_str(), view.size() + 1)) : nullptr;
}
MISSTEP_REPLACE(char*, __getcwd_chk, char* buffer, size_t size, size_t) { return shadowed_getcwd(buffer, size); }
MISSTEP_REPLACE(char*, get_current_dir_name, ) {
  return is_shadowed(".") ? shadowed_getcwd(nullptr, 0) : MISSTEP_NEXT(get_current_dir_name)();
}

MISSTEP_REPLACE(char*, realpath, const char* path, char* buffer) {
  Place place;
  if (is_shadowed(path)) {
    if (const long error = resolve(AT_FDCWD, path, true, place)) return fail_with(error);
    if (!place.exists()) return fail_with(-ENOENT);
  }
  if (!is_shadowed(path) || place.type == S_IFLNK) {
    // dlsym may give the oldest realpath, which allocates no buffer.
    char whole[PATH_MAX];
    if (MISSTEP_NEXT(realpath)(path, whole) == nullptr) return nullptr;
    place.view.assign(is_shadowed(path) ? view_of_actual(whole) : whole);
  }
  if (place.view.size() == 0) place.view.assign("/");
  if (buffer == nullptr) return strdup(place.view.c_str());
  return static_cast<char*>(std::memcpy(buffer, place.view.c_str(), place.view.size() + 1));
}
MISSTEP_REPLACE(char*, __realpath_chk, const char* path, char* buffer, size_t) {
  return shadowed_realpath(path, buffer);
}
MISSTEP_REPLACE(char*, canonicalize_file_name, const char* path) { return shadowed_realpath(path, nullptr); }

MISSTEP_REPLACE(ssize_t, readlinkat, int folder, const char* path, char* buffer, size_t size) {
  if (!is_shadowed(path)) return finish(sys(SYS_readlinkat, folder, path, buffer, size));
  return finish(look_at(folder, path, false, [&](int, const char* actual) {
    Path target;
    if (const long error = target.read_link(actual)) return error;
    const std::string_view view = view_of_actual(target.text());
    if (view.size() < size) size = view.size();
    std::memcpy(buffer, view.data(), size);
    return static_cast<long>(size);
  }));
}
MISSTEP_REPLACE(ssize_t, readlink, const char* path, char* buffer, size_t size) {
  return shadowed_readlinkat(AT_FDCWD, path, buffer, size);
}
MISSTEP_REPLACE(ssize_t, __readlink_chk, const char* path, char* buffer, size_t size, size_t) {
  return shadowed_readlink(path, buffer, size);
}
MISSTEP_REPLACE(ssize_t, __readlinkat_chk, int folder, const char* path, char* buffer, size_t size, size_t) {
  return shadowed_readlinkat(folder, path, buffer, size);
}

}  // namespace misstep::shadow

// Running and loading what the process has built, and keeping its children shadowed.

#include <alloca.h>

#include "harness/native/shadow/interpose.h"

namespace misstep::shadow {
namespace {

using Strings = const char* const*;

/// Where a program or library lies. A bare name is left to the caller's search if it `searches`.
const char* locate(const char* path, bool searches, Place& place) {
  if (!is_shadowed(path) || (searches && std::strchr(path, '/') == nullptr)) return path;
  if (resolve(AT_FDCWD, path, true, place) < 0) return path;
  // An unchanged program keeps the name that it was called by, from which it may find its own files.
  struct stat named;
  struct stat meant;
  const bool same = sys(SYS_newfstatat, AT_FDCWD, path, &named, 0) == 0 &&
                    status_of(place.actual.c_str(), meant) == 0 && named.st_dev == meant.st_dev &&
                    named.st_ino == meant.st_ino;
  return same || place.is_exempt() ? path : place.actual.c_str();
}

const char* entry_of(Strings environment, std::string_view start) {
  for (; environment != nullptr && *environment != nullptr; ++environment) {
    if (std::string_view(*environment).starts_with(start)) return *environment;
  }
  return nullptr;
}

/// `subprocess.run(..., env={...})` would otherwise start a child without the file shadow.
template <class Start>
int start_shadowed(const char* path, bool searches, Strings environment, Start start) {
  if (shadow_folder() == nullptr) return start(path, environment);
  constexpr std::string_view kInherited[] = {"LD_PRELOAD=", "MISSTEP_SHADOW=", "MISSTEP_UNGUARDED="};
  size_t count = 0;
  while (environment != nullptr && environment[count] != nullptr) ++count;
  auto** whole = static_cast<const char**>(alloca((count + std::size(kInherited) + 1) * sizeof(char*)));
  for (size_t i = 0; i < count; ++i) whole[i] = environment[i];
  for (const std::string_view name : kInherited) {
    const char* own = entry_of(environ, name);
    if (own != nullptr && entry_of(environment, name) == nullptr) whole[count++] = own;
  }
  whole[count] = nullptr;
  Place place;
  return start(locate(path, searches, place), whole);
}

[[gnu::noinline]] const char* locate_library(const char* path) {
  thread_local char kept[PATH_MAX];
  if (path == nullptr || std::strchr(path, '$') != nullptr) return path;
  Place place;
  if (locate(path, true, place) == path) return path;
  return static_cast<char*>(std::memcpy(kept, place.actual.c_str(), place.actual.size() + 1));
}

}  // namespace

MISSTEP_REPLACE(int, execve, const char* path, Strings arguments, Strings environment) {
  return start_shadowed(path, false, environment, [&](const char* actual, Strings whole) {
    return finish(sys(SYS_execve, actual, arguments, whole));
  });
}
MISSTEP_REPLACE(int, execvpe, const char* path, Strings arguments, Strings environment) {
  return start_shadowed(path, true, environment, [&](const char* actual, Strings whole) {
    return MISSTEP_NEXT(execvpe)(actual, arguments, whole);
  });
}
MISSTEP_REPLACE(int, execv, const char* path, Strings arguments) { return shadowed_execve(path, arguments, environ); }
MISSTEP_REPLACE(int, execvp, const char* path, Strings arguments) { return shadowed_execvpe(path, arguments, environ); }

MISSTEP_REPLACE(int, posix_spawn, pid_t* child, const char* path, void* actions, void* options, Strings arguments,
                Strings environment) {
  return start_shadowed(path, false, environment, [&](const char* actual, Strings whole) {
    return MISSTEP_NEXT(posix_spawn)(child, actual, actions, options, arguments, whole);
  });
}
MISSTEP_REPLACE(int, posix_spawnp, pid_t* child, const char* path, void* actions, void* options, Strings arguments,
                Strings environment) {
  return start_shadowed(path, true, environment, [&](const char* actual, Strings whole) {
    return MISSTEP_NEXT(posix_spawnp)(child, actual, actions, options, arguments, whole);
  });
}

MISSTEP_REPLACE(int, posix_spawn_file_actions_addopen, void* actions, int descriptor, const char* path, int flags,
                mode_t mode) {
  Place place;
  if (const long error = is_shadowed(path) ? prepare_open(AT_FDCWD, path, flags, place) : 0)
    return static_cast<int>(-error);
  return MISSTEP_NEXT(posix_spawn_file_actions_addopen)(actions, descriptor,
                                                        is_shadowed(path) ? place.actual.c_str() : path, flags, mode);
}
MISSTEP_REPLACE(int, posix_spawn_file_actions_addchdir_np, void* actions, const char* path) {
  Place place;
  if (const long error = is_shadowed(path) ? prepare_entering(path, place) : 0) return static_cast<int>(-error);
  return MISSTEP_NEXT(posix_spawn_file_actions_addchdir_np)(actions, is_shadowed(path) ? place.actual.c_str() : path);
}

// dlopen searches the run path of whichever library its return address lies in. So this must end in a tail call, and
// the path cannot live on its stack.
MISSTEP_REPLACE(void*, dlopen, const char* path, int flags) {
  return MISSTEP_NEXT(dlopen)(locate_library(path), flags);
}

}  // namespace misstep::shadow

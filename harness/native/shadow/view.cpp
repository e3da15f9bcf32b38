#include "harness/native/shadow/view.h"

#include <cstdint>
#include <cstdlib>
#include <utility>

#include "harness/native/shadow/raw_renames.h"

namespace misstep::shadow {
namespace {

constexpr int kMostLinks = 40;
// Linux 5.6 added these, and older headers lack them. An older kernel refuses the call, which is only slower.
constexpr long kOpenat2 = 437;
constexpr uint64_t kResolveNoSymlinks = 4;

bool lies_in(std::string_view path, std::string_view folder) {
  return path.starts_with(folder) && (path.size() == folder.size() || path[folder.size()] == '/');
}

/// A variable that is read afresh each time. Under misstep, a program that clears its environment keeps the last value.
struct Variable {
  const char* name;
  bool lasts = false;
  char last[2 * PATH_MAX] = {};

  const char* value() {
    const char* now = std::getenv(name);
    if (now == nullptr) return last;
    if (lasts && std::strcmp(now, last) != 0) std::strncpy(last, now, sizeof last - 1);
    return now;
  }
};
constinit Variable shadow_variable{"MISSTEP_SHADOW"};
constinit Variable unguarded_variable{"MISSTEP_UNGUARDED"};

[[gnu::constructor]] void remember_variables() {
  for (Variable* variable : {&shadow_variable, &unguarded_variable}) {
    variable->lasts = std::getenv("MISSTEP_FIRST_IN_LD_PRELOAD") != nullptr;
    variable->value();
  }
}

/// People keep files in /dev/shm too. NCCL's must really be in memory.
bool is_device(std::string_view path) {
  constexpr std::string_view kDevices = "/dev/";
  return path.starts_with(kDevices) && path != kDevices &&
         (!lies_in(path, "/dev/shm") || path.starts_with("/dev/shm/nccl-"));
}

/// The exempt folder that holds `path`, or nothing.
std::string_view exempt_folder_of(std::string_view path, std::string_view shadow) {
  if (is_device(path)) return "/dev";
  for (std::string_view list : {"/proc:/sys", unguarded_variable.value()}) {
    while (!list.empty()) {
      std::string_view folder = take_until(list, ':');
      while (folder.ends_with('/')) folder.remove_suffix(1);
      if (!folder.empty() && lies_in(path, folder)) return folder;
    }
  }
  while (shadow.ends_with('/')) shadow.remove_suffix(1);
  return lies_in(path, shadow) ? shadow : std::string_view();
}

long read_type(Place& place) {
  struct stat status;
  const long result = status_of(place.actual.c_str(), status);
  place.type = result == 0 ? status.st_mode & S_IFMT : 0;
  return result == -ENOENT ? 0 : result;
}

long step_in_shadow(std::string_view name, Place& place, Path& scratch) {
  place.actual.descend(name);
  if (const long error = read_type(place)) return error;
  if (!place.exists()) {
    scratch.assign(place.actual.folder());
    scratch.descend(kPartial);
    if (present(scratch.c_str()) && read_origin(AT_FDCWD, place.actual.folder(), scratch)) {
      place.actual.assign(scratch.text());
      place.actual.descend(name);
      place.kind = Place::Kind::kReal;
    }
    // Otherwise another process may have completed the folder between the two looks.
    if (const long error = read_type(place)) return error;
  }
  if (place.is_real() || place.type != S_IFLNK) return 0;
  // A stub may be replaced by a copy at any moment.
  if (scratch.read_link(place.actual.c_str()) < 0) return read_type(place);
  if (!lies_in(scratch.text(), kStub)) return 0;
  place.actual.assign(after(scratch.text(), kStub.size()));
  place.kind = Place::Kind::kReal;
  return read_type(place);
}

/// Below a real folder only links matter, and one call can tell that there are none on the way to the last name.
void skip_plain_folders(std::string_view& rest, Place& place, Path& scratch) {
  const size_t slash = rest.rfind('/');
  if (slash == std::string_view::npos || slash + 1 == rest.size()) return;
  scratch.assign(place.actual.text());
  scratch.descend(before(rest, slash + 1));
  for (const std::string_view detour : {"//", "/./", "/../"}) {
    if (scratch.text().find(detour) != std::string_view::npos) return;
  }
  const uint64_t how[] = {O_PATH | O_DIRECTORY | O_CLOEXEC, 0, kResolveNoSymlinks};
  const long folder = sys(kOpenat2, AT_FDCWD, scratch.c_str(), &how, sizeof how);
  if (folder < 0) return;
  sys(SYS_close, folder);
  place.view.descend(before(rest, slash));
  place.actual.descend(before(rest, slash));
  rest = after(rest, slash + 1);
}

/// Puts `place` at the root, or at the exempt folder that `path` starts with, and returns the rest of `path`.
std::string_view start_walk(std::string_view path, std::string_view shadow, Place& place) {
  const std::string_view exempt = exempt_folder_of(path, shadow);
  const bool inside = !exempt.empty() && exempt.size() < path.size();
  place.type = S_IFDIR;
  place.view.assign(inside ? exempt : "");
  place.actual.assign(inside ? exempt : shadow);
  place.kind = inside ? Place::Kind::kExempt : Place::Kind::kShadow;
  if (!inside) {
    place.actual.append(kTree);
    if (!present(place.actual.c_str())) {
      place.actual.assign("");
      place.kind = Place::Kind::kReal;
    }
  }
  return after(path, place.view.size());
}

/// Returns 1 at a link and 2 at "..", having rewritten `path` for another walk.
long walk(Path& path, bool follow, std::string_view shadow, Place& place) {
  Path scratch;
  std::string_view rest = start_walk(view_of_actual(path.text()), shadow, place);
  bool may_skip = true;
  while (!rest.empty()) {
    if (place.is_real() && !rest.starts_with('/') && std::exchange(may_skip, false))
      skip_plain_folders(rest, place, scratch);
    const bool slash = rest.find('/') != std::string_view::npos;
    const std::string_view name = take_until(rest, '/');
    const bool last = rest.find_first_not_of('/') == std::string_view::npos;
    if (name.empty() || name == ".") continue;

    if (name == "..") {
      scratch.assign(place.view.folder());
    } else {
      place.view.descend(name);
      if (!exempt_folder_of(place.view.text(), shadow).empty()) {
        place.kind = Place::Kind::kExempt;
        place.actual.assign(place.view.folder());
      }
      if (place.kind != Place::Kind::kShadow) place.actual.descend(name);
      const long error = place.kind == Place::Kind::kShadow ? step_in_shadow(name, place, scratch) : read_type(place);
      if (place.view.too_long() || place.actual.too_long()) return -ENAMETOOLONG;
      if (error < 0) return error;
      if (!place.exists()) return last ? 0 : -ENOENT;
      if (place.type != S_IFLNK) {
        if (slash && !place.is_folder()) return -ENOTDIR;
        continue;
      }
      // A link under /proc may name a pipe or a deleted file, which only the kernel can follow.
      if (!slash && (!follow || lies_in(place.view.text(), "/proc"))) return 0;
      if (const long unread = scratch.read_link(place.actual.c_str())) return unread == -EINVAL ? 1 : unread;
      if (!scratch.text().starts_with('/')) scratch.assign(Path(place.view.folder(), "/", scratch).text());
    }
    if (slash) scratch.descend(rest);
    if (scratch.too_long()) return -ENAMETOOLONG;
    path.assign(scratch.text());
    return name == ".." ? 2 : 1;
  }
  if (place.actual.size() == 0) place.actual.assign("/");
  return 0;
}

}  // namespace

const char* shadow_folder() {
  const char* folder = shadow_variable.value();
  return *folder != 0 ? folder : nullptr;
}

std::string_view view_of_actual(std::string_view actual) {
  const size_t tree = actual.find(kTree);
  if (tree == std::string_view::npos || !lies_in(after(actual, tree), kTree)) return actual;
  const std::string_view view = after(actual, tree + kTree.size());
  return view.empty() ? "/" : view;
}

long view_of_descriptor(int descriptor, Path& view) {
  if (descriptor == AT_FDCWD) {
    if (const long error = view.read_working_folder()) return error;
  } else if (descriptor < 0 || view.read_link(Path("/proc/self/fd/", descriptor).c_str()) < 0) {
    return -EBADF;
  }
  view.assign(view_of_actual(view.text()));
  return view.text().starts_with('/') ? 0 : -ENOTDIR;
}

bool read_origin(long descriptor, std::string_view folder, Path& origin) {
  if (origin.read_link(Path(folder, "/", kOrigin).c_str(), descriptor) < 0) return false;
  origin.assign(after(origin.text(), kStub.size()));
  return true;
}

long resolve(int folder, const char* path, bool follow, Place& place) {
  const char* shadow = shadow_folder();
  if (shadow == nullptr || *shadow != '/') return -EINVAL;
  trap_raw_renames();
  Path whole;
  if (*path != '/') {
    if (const long error = view_of_descriptor(folder, whole)) return error;
    if (whole.size() > 1) whole.append("/");
  }
  whole.append(path);
  if (whole.too_long()) return -ENAMETOOLONG;
  for (int links = 0; links <= kMostLinks;) {
    const long result = walk(whole, follow, shadow, place);
    if (result <= 0) return result;
    links += result == 1 ? 1 : 0;
  }
  return -ELOOP;
}

}  // namespace misstep::shadow

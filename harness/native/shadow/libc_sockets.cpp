// Unix sockets that have a path, which is how a DataLoader's workers hand over tensors.

#include <sys/socket.h>
#include <sys/un.h>

#include <algorithm>
#include <cstddef>

#include "harness/native/shadow/interpose.h"

namespace misstep::shadow {
namespace {

constexpr size_t kPathOffset = offsetof(sockaddr_un, sun_path);

bool shadowed_path_of(const sockaddr_un* address, socklen_t size, Path& path) {
  if (address == nullptr || size <= kPathOffset || size > sizeof *address || address->sun_family != AF_UNIX)
    return false;
  path.assign({address->sun_path, strnlen(address->sun_path, size - kPathOffset)});
  return is_shadowed(path.c_str());
}

bool set_address(sockaddr_un& address, const Path& path) {
  address = {.sun_family = AF_UNIX};
  if (path.size() >= sizeof address.sun_path) return false;
  std::memcpy(address.sun_path, path.c_str(), path.size());
  return true;
}

/// An address holds 107 characters, so a path in the shadow is reached through its open folder.
template <class Call>
long with_address(const char* actual, Call call) {
  const Path path(actual);
  sockaddr_un address;
  if (view_of_actual(path.text()) == path.text() && set_address(address, path)) return call(&address);
  const Descriptor folder(Path(path.folder()).c_str(), O_PATH);
  if (folder.number() < 0) return folder.number();
  return set_address(address, Path("/proc/self/fd/", folder.number(), path.last())) ? call(&address) : -ENAMETOOLONG;
}

/// The link in the shadow that remembers by which name a socket was bound.
bool name_record_of(int socket, Path& record) {
  struct stat status;
  if (shadow_folder() == nullptr || sys(SYS_fstat, socket, &status) < 0) return false;
  record.assign(Path(shadow_folder(), "/socket-", status.st_ino).text());
  return true;
}

}  // namespace

MISSTEP_REPLACE(int, bind, int socket, const sockaddr_un* address, socklen_t size) {
  Path path;
  if (!shadowed_path_of(address, size, path)) return MISSTEP_NEXT(bind)(socket, address, size);
  const long result = create_at(AT_FDCWD, path.c_str(), [&](int, const char* actual) {
    return with_address(actual, [&](const sockaddr_un* real) { return sys(SYS_bind, socket, real, sizeof *real); });
  });
  if (Path record; result == 0 && name_record_of(socket, record)) {
    sys(SYS_unlinkat, AT_FDCWD, record.c_str(), 0);
    sys(SYS_symlinkat, path.c_str(), AT_FDCWD, record.c_str());
  }
  return finish(result == -EEXIST ? -EADDRINUSE : result);
}

MISSTEP_REPLACE(int, connect, int socket, const sockaddr_un* address, socklen_t size) {
  Path path;
  if (!shadowed_path_of(address, size, path)) return MISSTEP_NEXT(connect)(socket, address, size);
  return finish(look_at(AT_FDCWD, path.c_str(), true, [&](int, const char* actual) {
    return with_address(actual, [&](const sockaddr_un* real) { return sys(SYS_connect, socket, real, sizeof *real); });
  }));
}

MISSTEP_REPLACE(ssize_t, sendto, int socket, const void* data, size_t count, int flags, const sockaddr_un* address,
                socklen_t size) {
  Path path;
  if (!shadowed_path_of(address, size, path)) return MISSTEP_NEXT(sendto)(socket, data, count, flags, address, size);
  return finish(look_at(AT_FDCWD, path.c_str(), true, [&](int, const char* actual) {
    return with_address(actual, [&](const sockaddr_un* real) {
      return sys(SYS_sendto, socket, data, count, flags, real, sizeof *real);
    });
  }));
}

// Python's multiprocessing tells other processes the address that this gives.
MISSTEP_REPLACE(int, getsockname, int socket, sockaddr_un* address, socklen_t* size) {
  sockaddr_un named = {};
  socklen_t named_size = sizeof named;
  Path record;
  Path path;
  const bool renamed = sys(SYS_getsockname, socket, &named, &named_size) == 0 &&
                       shadowed_path_of(&named, named_size, path) && name_record_of(socket, record) &&
                       path.read_link(record.c_str()) == 0 && set_address(named, path);
  if (!renamed) return MISSTEP_NEXT(getsockname)(socket, address, size);
  named_size = kPathOffset + path.size() + 1;
  std::memcpy(address, &named, std::min(*size, named_size));
  *size = named_size;
  return 0;
}

}  // namespace misstep::shadow

#pragma once

// What each kind of system call means in the view. `call` is the call itself, given a folder's descriptor and a path.

#include "harness/native/shadow/shadow.h"

namespace misstep::shadow {

/// A call that only reads an entry.
template <class Call>
long look_at(int folder, const char* path, bool follow, Call call) {
  if (!is_shadowed(path)) return call(folder, path);
  Place place;
  if (const long error = resolve(folder, path, follow, place)) return error;
  return place.exists() ? call(AT_FDCWD, place.actual.c_str()) : -ENOENT;
}

/// A call that changes an entry, or its attributes.
template <class Call>
long change_at(int folder, const char* path, bool follow, Call call) {
  if (!is_shadowed(path)) return call(folder, path);
  Shadow shadow;
  Place place;
  if (const long error = resolve(folder, path, follow, place)) return error;
  if (const long error = shadow.copy_up(place)) return error;
  return call(AT_FDCWD, place.actual.c_str());
}

/// A call that makes an entry under a free name.
template <class Call>
long create_at(int folder, const char* path, Call call) {
  if (!is_shadowed(path)) return call(folder, path);
  Shadow shadow;
  Place place;
  if (const long error = resolve(folder, path, false, place)) return error;
  if (place.exists()) return -EEXIST;
  if (const long error = shadow.make_room(place)) return error;
  return call(AT_FDCWD, place.actual.c_str());
}

/// Whether this is a real file or folder that was opened for reading, whose attributes can be changed all the same.
bool needs_copy(int descriptor, Path& view);

/// A call that changes the attributes of an open file.
template <class Call>
long change_open(int descriptor, Call call) {
  Path view;
  if (!needs_copy(descriptor, view)) return call(descriptor);
  return change_at(AT_FDCWD, view.c_str(), false, [&](int, const char* actual) {
    const Descriptor copy(actual, O_RDONLY);
    return copy.number() < 0 ? copy.number() : call(static_cast<int>(copy.number()));
  });
}

/// Finds, and if need be makes, what `open` with these flags should open.
long prepare_open(int folder, const char* path, int flags, Place& place);

/// Finds the folder whose listing is that of `path` in the view.
long prepare_listing(int folder, const char* path, Place& place);

/// Finds the folder to work in: the real one if there is one, which programs without the file shadow can read too.
long prepare_entering(const char* path, Place& place);

long open_at(int folder, const char* path, int flags, mode_t mode);
long unlink_at(int folder, const char* path, int flags);
long link_at(int from_folder, const char* from, int to_folder, const char* to, int flags);
long rename_at(int from_folder, const char* from, int to_folder, const char* to, unsigned flags);

}  // namespace misstep::shadow

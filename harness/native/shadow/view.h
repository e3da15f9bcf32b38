#pragma once

// Finds what a path leads to in the view.

#include "harness/native/shadow/layout.h"
#include "harness/native/shadow/system.h"

namespace misstep::shadow {

/// MISSTEP_SHADOW as it is now, or null.
const char* shadow_folder();

/// Whether a call on this path is the file shadow's business.
inline bool is_shadowed(const char* path) { return path != nullptr && *path != 0 && shadow_folder() != nullptr; }

/// What a path leads to.
struct Place {
  enum class Kind { kReal, kShadow, kExempt };

  Path view;    ///< Absolute, and free of links and dots. The root is empty.
  Path actual;  ///< What to tell the kernel.
  Kind kind = Kind::kReal;
  mode_t type = 0;  ///< 0 if nothing has that name yet.

  bool exists() const { return type != 0; }
  bool is_folder() const { return type == S_IFDIR; }
  bool is_real() const { return kind == Kind::kReal; }
  bool is_exempt() const { return kind == Kind::kExempt; }
};

/// Walks `path` as the kernel would walk the view. It is no error if only the last name is missing.
long resolve(int folder, const char* path, bool follow, Place& place);

/// The path in the view of an open file, or of AT_FDCWD.
long view_of_descriptor(int descriptor, Path& view);

/// The path in the view of one that the kernel gave.
std::string_view view_of_actual(std::string_view actual);

/// The real folder that a folder of the shadow stands for. The root is empty.
bool read_origin(long descriptor, std::string_view folder, Path& origin);

}  // namespace misstep::shadow

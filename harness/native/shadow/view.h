#pragma once

// The view is the file system as a shadowed process sees it. The shadow's folder `kTree` mirrors the root, and holds:
//   - the files, links and folders that were made or changed;
//   - in a folder that stands for a real one, the link `kOrigin`, which names that one;
//   - beside it, `kPartial`, for as long as a name that is absent there is still to be looked up in the origin;
//   - stubs: links that stand for an unchanged real entry, wherever that has been moved in the view.
// Every link to something real starts with `kStub`, which the kernel cannot follow. So nothing writes through one.

#include "harness/native/shadow/system.h"

namespace misstep::shadow {

inline constexpr std::string_view kTree = "/.misstep-view";
inline constexpr std::string_view kStub = "/dev/null/real";
inline constexpr const char* kOrigin = ".misstep-origin";
inline constexpr const char* kPartial = ".misstep-partial";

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

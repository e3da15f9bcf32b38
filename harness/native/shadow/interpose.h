#pragma once

#include "harness/native/interpose.h"
#include "harness/native/shadow/operations.h"

namespace misstep::shadow {

/// For a function of the C library that is called inside an operation.
inline long result_of(long returned) { return returned < 0 ? -errno : returned; }

inline std::nullptr_t fail_with(long error) {
  finish(error);
  return nullptr;
}

inline bool follows(int flags) { return (flags & AT_SYMLINK_NOFOLLOW) == 0; }

}  // namespace misstep::shadow

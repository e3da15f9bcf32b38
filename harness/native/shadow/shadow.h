#pragma once

#include <cstdint>

#include "harness/native/shadow/view.h"

namespace misstep::shadow {

/// The right to change the shadow's layout, which one thread of one process has at a time. Readers take no lock, and a
/// writer may be killed at any point, so each step leaves the view as it was.
class Shadow {
 public:
  Shadow();
  Shadow(const Shadow&) = delete;
  ~Shadow();

  /// Moves a name that is to be created or replaced into the shadow: only its folder needs to be there.
  long make_room(Place& place);

  /// Moves an entry into the shadow. A file's content is left behind if it is about to be overwritten.
  long copy_up(Place& place, bool with_content = true);

  /// Gives an entry a name in the shadow whose removal removes it from the view. It copies no file.
  long detach(Place& place);

  /// Gives a folder of the shadow a stub for each entry of its origin, so that the kernel can list it.
  long complete(std::string_view folder);

  /// Readies a folder for being removed or replaced, if it is empty.
  long vacate(Place& place);

 private:
  long put_copy(Place& place, bool with_content);

  Path folder_;
  uint64_t signals_ = 0;
  long lock_;
};

}  // namespace misstep::shadow

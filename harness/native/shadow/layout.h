#pragma once

// The view is the file system as a shadowed process sees it. The shadow's folder `kTree` mirrors the root, and holds:
//   - the files, links and folders that were made or changed;
//   - in a folder that stands for a real one, the link `kOrigin`, which names that one;
//   - beside it, `kPartial`, for as long as a name that is absent there is still to be looked up in the origin;
//   - stubs: links that stand for an unchanged real entry, wherever that has been moved in the view.
// Every link to something real starts with `kStub`, which the kernel cannot follow. So nothing writes through one.

#include <string_view>

namespace misstep::shadow {

inline constexpr std::string_view kTree = "/.misstep-view";
inline constexpr std::string_view kStub = "/dev/null/real";
inline constexpr const char* kOrigin = ".misstep-origin";
inline constexpr const char* kPartial = ".misstep-partial";

}  // namespace misstep::shadow

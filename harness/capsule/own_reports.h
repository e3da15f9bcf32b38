#pragma once

// Tells a report that this user made, in this folder, from one whose commands are somebody else's. Anything in the
// report itself could be forged, so a private record is kept of each one's commands.

#include <string>
#include <vector>

namespace misstep::capsule {

/// If no record can be kept, the report will count as made elsewhere.
void remember_report(const std::vector<std::string>& commands);

bool is_own_report(const std::vector<std::string>& commands);

}  // namespace misstep::capsule

#pragma once

// Makes whole summaries of the parts that the ranks of a sharded run have measured.
//
// In the place of a summary the probe writes {"parts": [...]}. Each part is a summary with the `ranks` whose parts add
// up to one copy of those tensors. A rank's whole is the sum of all parts that name it, so ranks that hold copies can
// still be seen to differ. An event may also have {"as_on": {"rank": R, "keys": [...]}}, for what only one stage of a
// pipeline knows.

#include <ostream>

#include "harness/history/history.h"

namespace misstep::history {

/// Writes the history's first run, with its header. It holds one batch of each rank at a time.
void assemble(const History& parts, std::ostream& whole);

}  // namespace misstep::history

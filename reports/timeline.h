#pragma once

#include <string>

#include "harness/checker/result.h"

namespace misstep::reports {

/// A few lines on the batches around a finding, reaching back to the fault before it if that is near.
std::string timeline(const Result& result, const Location& where);

}  // namespace misstep::reports

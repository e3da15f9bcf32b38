#pragma once

#include <stdexcept>
#include <string>

/// For what must be true whatever the input. It stays on in every build, and throws, so that a bug of misstep's own
/// becomes the status `error` of one scenario and never a verdict.
#define MISSTEP_ASSERT(condition) \
  ((condition) ? void()           \
               : throw std::logic_error("a bug in misstep: " #condition " does not hold in " + std::string(__func__)))

#pragma once

#include <cstddef>

#include "trainer/kernels/coefficients.h"

namespace misstep::benchmarks {

/// Reads and writes AdamW's four buffers, which are aligned to four floats and hold a multiple of four.
void launch_bare_pass(const kernels::Buffers& buffers, std::size_t count, void* stream);

}  // namespace misstep::benchmarks

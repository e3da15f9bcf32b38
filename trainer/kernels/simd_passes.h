#pragma once

// The vectorised loops, on one thread. Each call goes to the best instruction set that the processor has.

#include <cstddef>
#include <span>

#include "trainer/kernels/coefficients.h"
#include "trainer/kernels/kernels.h"

namespace misstep::kernels::simd {

GradientStats measure(std::span<const float> values);

/// Returns the stats of what it leaves in `sum`.
GradientStats accumulate(std::span<const float> gradient, Store store, float* sum);

/// `position` is a multiple of 32.
Summary summarise(std::span<const float> values, std::size_t position);

void update(const Buffers& buffers, const StepCoefficients& step, const GroupCoefficients& group, float factor,
            std::size_t begin, std::size_t end);

}  // namespace misstep::kernels::simd

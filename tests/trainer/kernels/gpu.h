#pragma once

#include <memory>

#include "tests/trainer/kernels/runner.h"

namespace misstep::kernels::testing::gpu {

/// Whether the build has nvcc's kernels, and the machine a GPU.
bool is_available();

std::unique_ptr<Runner> make_runner();

}  // namespace misstep::kernels::testing::gpu

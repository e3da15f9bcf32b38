#include <stdexcept>

#include "tests/trainer/kernels/gpu.h"

namespace misstep::kernels::testing::gpu {

bool is_available() { return false; }

std::unique_ptr<Runner> make_runner() { throw std::logic_error("built without nvcc"); }

}  // namespace misstep::kernels::testing::gpu

#include <cstdlib>

#include "tests/trainer/kernels/gpu.h"

namespace misstep::kernels::testing::gpu {

std::optional<std::string> why_unavailable() { return "built without nvcc"; }

std::unique_ptr<Kernels> make_kernels() { std::abort(); }

std::pmr::memory_resource* memory() { std::abort(); }

void wait() { std::abort(); }

}  // namespace misstep::kernels::testing::gpu

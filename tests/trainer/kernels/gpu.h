#pragma once

#include <memory>
#include <memory_resource>
#include <optional>
#include <string>

#include "trainer/kernels/kernels.h"

namespace misstep::kernels::testing::gpu {

/// If this gives a reason, the other functions must not be called.
std::optional<std::string> why_unavailable();

std::unique_ptr<Kernels> make_kernels();

/// Memory that both the GPU and the host can use.
std::pmr::memory_resource* memory();

void wait();

}  // namespace misstep::kernels::testing::gpu

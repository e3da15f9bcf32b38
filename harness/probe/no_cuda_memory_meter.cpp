#include <stdexcept>

#include "harness/probe/memory_meter.h"

namespace misstep::probe {

MemoryMeter& cuda_memory_meter(c10::Device /*device*/) { throw std::runtime_error("misstep was built without CUDA"); }

}  // namespace misstep::probe

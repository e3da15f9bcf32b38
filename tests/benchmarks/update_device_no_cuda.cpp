#include <stdexcept>

#include "tests/benchmarks/update_device.h"

namespace misstep::benchmarks {

UpdateDevice cuda_update_device() {
  throw std::runtime_error("--device cuda needs a build with nvcc and a CUDA LibTorch");
}

}  // namespace misstep::benchmarks

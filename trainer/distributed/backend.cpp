#include "trainer/distributed/backend.h"

#include <ATen/Parallel.h>

#include <stdexcept>

namespace misstep {

std::unique_ptr<kernels::Kernels> kernels_for(c10::Device device) {
  if (device.is_cpu()) return kernels::cpu_kernels(at::get_num_threads());
  if (device.is_cuda()) return kernels_on_cuda(device);
  throw std::invalid_argument("misstep has no kernels for the device " + device.str());
}

}  // namespace misstep

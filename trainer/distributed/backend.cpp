#include "trainer/distributed/backend.h"

#include <ATen/Parallel.h>

#include <stdexcept>

namespace misstep {
namespace {

KernelFactory extension_kernels = nullptr;

}  // namespace

void set_extension_kernels(KernelFactory factory) { extension_kernels = factory; }

std::unique_ptr<kernels::FusedKernels> kernels_for(c10::Device device) {
  if (device.is_cpu()) return kernels::cpu_kernels(at::get_num_threads());
  if (device.is_cuda()) return kernels_on_cuda(device);
  if (device.is_privateuseone() && extension_kernels != nullptr) return extension_kernels();
  throw std::invalid_argument("misstep has no kernels for the device " + device.str());
}

}  // namespace misstep

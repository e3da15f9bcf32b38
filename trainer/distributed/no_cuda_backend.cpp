#include <stdexcept>

#include "trainer/distributed/backend.h"

namespace misstep {
namespace {

[[noreturn]] void refuse() { throw std::runtime_error("misstep was built without CUDA"); }

}  // namespace

int cuda_device_count() { return 0; }

bool built_with_cuda() { return false; }

std::unique_ptr<kernels::FusedKernels> kernels_on_cuda(c10::Device /*device*/) { refuse(); }

c10::intrusive_ptr<c10d::Backend> nccl_backend(const c10::intrusive_ptr<c10d::Store>& /*store*/, int /*rank*/,
                                               int /*size*/, std::chrono::milliseconds /*timeout*/) {
  refuse();
}

}  // namespace misstep

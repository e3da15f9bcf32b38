#include "tests/trainer/kernels/backends.h"

#include "tests/emulation/emulated_gpu.h"
#include "tests/trainer/kernels/gpu.h"
#include "trainer/kernels/simd_targets.h"

// Highway reads the list of targets above.
#include <hwy/targets.h>

namespace misstep::kernels::testing {

std::vector<Backend> cpu_backends() {
  std::vector<Backend> backends{{"reference", Backend::Kind::reference}};
  for (const std::int64_t target : hwy::SupportedAndGeneratedTargets()) {
    backends.push_back({hwy::TargetName(target), Backend::Kind::highway, target});
  }
  return backends;
}

std::vector<Backend> gpu_backends() {
  std::vector<Backend> backends{{"emulated", Backend::Kind::emulated}};
  if (gpu::is_available()) backends.push_back({"cuda", Backend::Kind::cuda});
  return backends;
}

void BackendTest::SetUp() {
  switch (GetParam().kind) {
    case Backend::Kind::reference:
      runner_ = std::make_unique<Runner>(reference_kernels());
      break;
    case Backend::Kind::highway:
      hwy::SetSupportedTargetsForTest(GetParam().highway_target);
      runner_ = std::make_unique<Runner>(cpu_kernels(1));
      break;
    case Backend::Kind::emulated:
      runner_ = std::make_unique<Runner>(emulation::queued_kernels(), Device{.wait = emulation::wait});
      break;
    case Backend::Kind::cuda:
      runner_ = gpu::make_runner();
      break;
  }
}

void BackendTest::TearDown() { hwy::SetSupportedTargetsForTest(0); }

}  // namespace misstep::kernels::testing

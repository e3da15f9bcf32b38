#include "tests/trainer/kernels/backends.h"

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

void BackendTest::SetUp() {
  switch (GetParam().kind) {
    case Backend::Kind::reference:
      runner_ = std::make_unique<Runner>(reference_kernels());
      break;
    case Backend::Kind::highway:
      hwy::SetSupportedTargetsForTest(GetParam().highway_target);
      runner_ = std::make_unique<Runner>(cpu_kernels(1));
      break;
    case Backend::Kind::cuda:
      if (const auto reason = gpu::why_unavailable()) GTEST_SKIP() << *reason;
      runner_ = std::make_unique<Runner>(gpu::make_kernels(), gpu::memory(), gpu::wait);
      break;
  }
}

void BackendTest::TearDown() { hwy::SetSupportedTargetsForTest(0); }

}  // namespace misstep::kernels::testing

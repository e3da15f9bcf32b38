#pragma once

#include <gtest/gtest.h>

#include <cstdint>
#include <ostream>
#include <string>
#include <vector>

#include "tests/trainer/kernels/runner.h"

namespace misstep::kernels::testing {

struct Backend {
  enum class Kind { reference, highway, emulated, cuda };
  std::string name;
  Kind kind;
  std::int64_t highway_target = 0;
};

inline std::ostream& operator<<(std::ostream& out, const Backend& backend) { return out << backend.name; }

/// The reference, and every Highway target that was compiled and that this processor can run.
std::vector<Backend> cpu_backends();

/// The CUDA kernels under emulation, and on a GPU if there is one.
std::vector<Backend> gpu_backends();

class BackendTest : public ::testing::TestWithParam<Backend> {
 protected:
  void SetUp() override;
  void TearDown() override;

  Runner& runner() { return *runner_; }
  [[nodiscard]] const Runner& reference() const { return reference_; }

 private:
  std::unique_ptr<Runner> runner_;
  Runner reference_{reference_kernels()};
};

}  // namespace misstep::kernels::testing

#define MISSTEP_TEST_ON_EVERY_BACKEND(Suite)                                                                      \
  INSTANTIATE_TEST_SUITE_P(Cpu, Suite, ::testing::ValuesIn(cpu_backends()), ::testing::PrintToStringParamName()); \
  INSTANTIATE_TEST_SUITE_P(Gpu, Suite, ::testing::ValuesIn(gpu_backends()), ::testing::PrintToStringParamName())

// misstep-worker with the stand-in as its GPU, and the CUDA kernels under emulation. MISSTEP_WORKER names it.

#include <unistd.h>

#include "harness/worker/server.h"
#include "tests/emulation/emulated_gpu.h"
#include "tests/stand_in/device.h"

int main() {
  misstep::set_extension_kernels(misstep::emulation::blocking_kernels);
  misstep::worker::serve({.built_in = true, .count = standin_count, .device_for = [](int rank) {
                            return at::Device(misstep::stand_in::kType,
                                              static_cast<at::DeviceIndex>(rank % standin_count()));
                          }});
  _exit(0);
}

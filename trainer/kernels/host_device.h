#pragma once

// Marks arithmetic that the CPU and CUDA back ends share, so that tests on a CPU cover both.
#ifdef __CUDACC__
#define MISSTEP_HOST_DEVICE __host__ __device__
#else
#define MISSTEP_HOST_DEVICE
#endif

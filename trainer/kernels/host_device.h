#pragma once

// Marks arithmetic that the CPU and CUDA back ends share, so that tests on a CPU cover both.
#ifdef __CUDACC__
#define MISSTEP_HOST_DEVICE __host__ __device__
#else
#define MISSTEP_HOST_DEVICE
#endif

// For the body of a hot loop, where a call would pass every vector through memory.
#ifdef __CUDACC__
#define MISSTEP_INLINE __host__ __device__ __forceinline__
#else
#define MISSTEP_INLINE inline __attribute__((always_inline))
#endif

misstep_library(misstep_kernels
  SOURCES cpu_kernels.cpp reference_kernels.cpp simd_measure.cpp simd_summarise.cpp simd_update.cpp
  PRIVATE hwy::hwy OpenMP::OpenMP_CXX)
# Without fused multiply-adds, the update gives the same bits on every instruction set.
target_compile_options(misstep_kernels PRIVATE -ffp-contract=off -fno-math-errno)
# The optimizer's options are tested inside the shared arithmetic, and should be hoisted out of the loop around it.
set_source_files_properties(simd_update.cpp PROPERTIES COMPILE_OPTIONS -O3)

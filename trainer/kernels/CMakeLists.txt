# Highway compiles a file once for each instruction set by including it again, which a unity build would break.
set(CMAKE_UNITY_BUILD OFF)

misstep_library(misstep_kernels
  SOURCES cpu_kernels.cpp reference_kernels.cpp simd_measure.cpp simd_summarise.cpp simd_update.cpp
  PRIVATE hwy::hwy OpenMP::OpenMP_CXX)
# Without fused multiply-adds, the update gives the same bits on every instruction set.
target_compile_options(misstep_kernels PRIVATE -ffp-contract=off -fno-math-errno)
# The optimizer's options are tested inside the shared arithmetic, and should be hoisted out of the loop around it.
set_source_files_properties(simd_update.cpp PROPERTIES COMPILE_OPTIONS -O3)

if(MISSTEP_HAS_NVCC)
  # With a CUDA LibTorch, share its runtime. Otherwise link one in, so that programs start on machines without CUDA.
  if(TARGET misstep_cudart)
    set(cuda_runtime misstep_cudart)
  else()
    set(cuda_runtime CUDA::cudart_static)
  endif()
  misstep_library(misstep_kernels_cuda SOURCES cuda_kernels.cu cuda_reductions.cu cuda_update.cu PUBLIC ${cuda_runtime})
  set_target_properties(misstep_kernels_cuda PROPERTIES CUDA_STANDARD 20)
  target_compile_options(misstep_kernels_cuda PRIVATE --fmad=false)
endif()

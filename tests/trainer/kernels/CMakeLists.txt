misstep_test(misstep_kernels_test
  SOURCES backends.cpp runner.cpp samples.cpp
    accumulate_test.cpp decide_test.cpp measure_test.cpp scaler_test.cpp summarise_test.cpp threads_test.cpp update_test.cpp
  LINK misstep_emulated_kernels misstep_kernels misstep_libtorch hwy::hwy)

if(TARGET misstep_kernels_cuda)
  target_sources(misstep_kernels_test PRIVATE gpu_cuda.cpp)
  target_link_libraries(misstep_kernels_test PRIVATE misstep_kernels_cuda)
else()
  target_sources(misstep_kernels_test PRIVATE gpu_no_cuda.cpp)
endif()

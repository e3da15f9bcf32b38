# A benchmark that includes Highway must be compiled on its own.
set(CMAKE_UNITY_BUILD OFF)

misstep_program(misstep_update_benchmark benchmarks
  SOURCES update_benchmark.cpp update_contenders.cpp update_device_cpu.cpp
  LINK misstep_trainer fmt::fmt hwy::hwy nlohmann_json::nlohmann_json OpenMP::OpenMP_CXX)

if(TARGET torch_cuda AND TARGET misstep_kernels_cuda)
  target_sources(misstep_update_benchmark PRIVATE bare_pass_cuda.cu update_device_cuda.cpp)
  target_link_libraries(misstep_update_benchmark PRIVATE misstep_kernels_cuda)
  set_target_properties(misstep_update_benchmark PROPERTIES CUDA_STANDARD 20 CUDA_RUNTIME_LIBRARY None)
else()
  target_sources(misstep_update_benchmark PRIVATE update_device_no_cuda.cpp)
endif()

misstep_program(misstep_loop_benchmark benchmarks SOURCES loop_benchmark.cpp LINK misstep_subject)

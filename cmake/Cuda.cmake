# Enables the CUDA language if there is an nvcc, and sets MISSTEP_HAS_NVCC. It needs neither a GPU nor a CUDA LibTorch.
set(MISSTEP_CUDA_KERNELS AUTO CACHE STRING "Compile the CUDA kernels: ON, OFF, or AUTO for wherever nvcc works")
set_property(CACHE MISSTEP_CUDA_KERNELS PROPERTY STRINGS AUTO ON OFF)
string(TOUPPER "${MISSTEP_CUDA_KERNELS}" cuda_wanted)

set(MISSTEP_HAS_NVCC OFF)
if(NOT cuda_wanted)
  return()
endif()

# A CUDA LibTorch has already chosen the compiler and the architectures.
if(NOT CMAKE_CUDA_COMPILER_LOADED)
  if(CMAKE_CUDA_COMPILER)
    set(MISSTEP_NVCC "${CMAKE_CUDA_COMPILER}")
  else()
    find_program(MISSTEP_NVCC NAMES $ENV{CUDACXX} nvcc PATHS /usr/local/cuda/bin)
  endif()
  # Both halves of the program must be built against one C++ library.
  if(NOT CMAKE_CUDA_HOST_COMPILER)
    set(CMAKE_CUDA_HOST_COMPILER "${CMAKE_CXX_COMPILER}")
  endif()

  if(MISSTEP_NVCC AND NOT MISSTEP_NVCC_WORKS)
    # enable_language would end the whole configuration over an nvcc that lacks C++20 or refuses the host compiler.
    set(probe "${CMAKE_CURRENT_BINARY_DIR}/nvcc_probe.cu")
    file(WRITE "${probe}" "#include <span>\n__global__ void probe() {}\n")
    execute_process(COMMAND "${MISSTEP_NVCC}" -std=c++20 -ccbin "${CMAKE_CUDA_HOST_COMPILER}" -c "${probe}" -o "${probe}.o"
      RESULT_VARIABLE probe_status OUTPUT_QUIET ERROR_VARIABLE probe_errors)
    if(probe_status EQUAL 0)
      set(MISSTEP_NVCC_WORKS ON CACHE INTERNAL "")
    else()
      message(WARNING "${MISSTEP_NVCC} cannot compile C++20 with ${CMAKE_CUDA_HOST_COMPILER}:\n${probe_errors}")
    endif()
  endif()

  if(NOT MISSTEP_NVCC_WORKS)
    if(NOT cuda_wanted STREQUAL "AUTO")
      message(FATAL_ERROR "MISSTEP_CUDA_KERNELS is on, but there is no working nvcc on PATH or in /usr/local/cuda/bin")
    endif()
    message(STATUS "No working nvcc: the CUDA kernels are left out")
    return()
  endif()

  set(CMAKE_CUDA_COMPILER "${MISSTEP_NVCC}" CACHE FILEPATH "CUDA compiler")
  if(NOT DEFINED CMAKE_CUDA_ARCHITECTURES AND NOT DEFINED ENV{CUDAARCHS})
    # Machine code for Ampere, and PTX that the driver compiles for anything later.
    set(CMAKE_CUDA_ARCHITECTURES 80 CACHE STRING "CUDA architectures")
  endif()
  enable_language(CUDA)
endif()

find_package(CUDAToolkit REQUIRED)
set(MISSTEP_HAS_NVCC ON)

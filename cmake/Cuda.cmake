# Enables the CUDA language if there is an nvcc, and sets MISSTEP_HAS_NVCC. It needs neither a GPU nor a CUDA LibTorch.
set(MISSTEP_HAS_NVCC OFF)
if(MISSTEP_CUDA STREQUAL "OFF")
  return()
endif()

# A project that embeds misstep may have chosen the compiler and the architectures already.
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

# CMake knows nvcc's flag for C++20 only from 3.25.2 on, and Debian 12 has 3.25.1.
if(NOT DEFINED CMAKE_CUDA20_STANDARD_COMPILE_OPTION)
  set(CMAKE_CUDA20_STANDARD_COMPILE_OPTION -std=c++20)
  set(CMAKE_CUDA20_EXTENSION_COMPILE_OPTION -std=c++20)
endif()
if(CMAKE_CXX_COMPILER_LAUNCHER AND NOT CMAKE_CUDA_COMPILER_LAUNCHER)
  set(CMAKE_CUDA_COMPILER_LAUNCHER "${CMAKE_CXX_COMPILER_LAUNCHER}")
endif()

# The kernels' library says which runtime a program gets.
set(CMAKE_CUDA_RUNTIME_LIBRARY None)

find_package(CUDAToolkit REQUIRED)
set(MISSTEP_HAS_NVCC ON)

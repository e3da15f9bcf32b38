cmake_minimum_required(VERSION 3.25)
project(misstep VERSION 0.1.0 LANGUAGES CXX)

option(MISSTEP_BUILD_TESTS "Build the tests and benchmarks" ${PROJECT_IS_TOP_LEVEL})
set(MISSTEP_CUDA AUTO CACHE STRING "Build for GPUs: ON, OFF, or AUTO for as much as nvcc and LibTorch allow")
set_property(CACHE MISSTEP_CUDA PROPERTY STRINGS AUTO ON OFF)
if(NOT MISSTEP_CUDA MATCHES "^(AUTO|ON|OFF)$")
  message(FATAL_ERROR "MISSTEP_CUDA must be AUTO, ON or OFF, not \"${MISSTEP_CUDA}\"")
endif()

list(APPEND CMAKE_MODULE_PATH "${PROJECT_SOURCE_DIR}/cmake")
include(Settings)
include(Dependencies)

add_subdirectory(trainer)
add_subdirectory(harness)
add_subdirectory(reports)

if(MISSTEP_BUILD_TESTS)
  enable_testing()
  add_subdirectory(tests)
endif()

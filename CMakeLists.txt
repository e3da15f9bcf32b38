cmake_minimum_required(VERSION 3.25)
project(misstep VERSION 0.1.0 LANGUAGES CXX)

option(MISSTEP_BUILD_TESTS "Build the tests and benchmarks" ON)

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

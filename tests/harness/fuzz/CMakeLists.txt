# libFuzzer needs clang, and the sanitizers need every library built again, so test_fuzz.py configures this folder as
# a project of its own. The main build only compiles the targets, which keeps them in step with the code.
cmake_minimum_required(VERSION 3.25)
set(fuzzers capsule history scenario table)
set(readers misstep_capsule misstep_scenario misstep_checker nlohmann_json::nlohmann_json)

if(NOT CMAKE_CURRENT_SOURCE_DIR STREQUAL CMAKE_SOURCE_DIR)
  list(TRANSFORM fuzzers APPEND _fuzzer.cpp)
  add_library(misstep_fuzz_targets OBJECT ${fuzzers})
  target_link_libraries(misstep_fuzz_targets PRIVATE ${readers})
  set_target_properties(misstep_fuzz_targets PROPERTIES UNITY_BUILD OFF)
  return()
endif()

project(misstep_fuzz LANGUAGES CXX)
set(CMAKE_BUILD_TYPE Fuzz)
set(sanitizers -fsanitize=address,undefined,float-cast-overflow -fno-sanitize-recover=all)
add_compile_options(-O1 -g1 -D_GLIBCXX_ASSERTIONS -fsanitize=fuzzer-no-link ${sanitizers})
add_link_options(${sanitizers})

set(MISSTEP_WITH_TORCH OFF)
add_subdirectory(../../.. misstep EXCLUDE_FROM_ALL)
find_package(nlohmann_json REQUIRED)
foreach(name IN LISTS fuzzers)
  add_executable(${name}_fuzzer ${name}_fuzzer.cpp)
  target_link_libraries(${name}_fuzzer PRIVATE ${readers})
  target_link_options(${name}_fuzzer PRIVATE -fsanitize=fuzzer)
endforeach()

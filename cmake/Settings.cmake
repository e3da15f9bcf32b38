set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)

if(NOT CMAKE_BUILD_TYPE AND NOT CMAKE_CONFIGURATION_TYPES)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "Build type" FORCE)
endif()
# Line tables keep backtraces readable at a fraction of the cost of full debug information.
set(CMAKE_CXX_FLAGS_RELEASE "-O2 -g1 -DNDEBUG")

find_program(CCACHE_PROGRAM ccache)
if(CCACHE_PROGRAM AND NOT CMAKE_CXX_COMPILER_LAUNCHER)
  set(CMAKE_CXX_COMPILER_LAUNCHER "${CCACHE_PROGRAM}")
endif()

# An installed program finds what was copied for it, and other libraries where they were at the build.
set(MISSTEP_BUNDLE lib/misstep/bundled)
if(NOT MISSTEP_PORTABLE)
  set(CMAKE_INSTALL_RPATH "$ORIGIN/../${MISSTEP_BUNDLE}/lib")
  set(CMAKE_INSTALL_RPATH_USE_LINK_PATH ON)
endif()

add_library(misstep_settings INTERFACE)
target_include_directories(misstep_settings INTERFACE "${PROJECT_SOURCE_DIR}")
target_compile_features(misstep_settings INTERFACE cxx_std_20)
target_compile_options(misstep_settings INTERFACE
  "$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra;-Wno-missing-field-initializers>")

# misstep_library(NAME SOURCES file... [PUBLIC target...] [PRIVATE target...])
function(misstep_library name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "" "SOURCES;PUBLIC;PRIVATE")
  add_library(${name} STATIC ${arg_SOURCES})
  target_link_libraries(${name} PUBLIC misstep_settings ${arg_PUBLIC} PRIVATE ${arg_PRIVATE})
endfunction()

# misstep_program(NAME FOLDER SOURCES file... LINK target...) puts the executable in FOLDER of the build tree.
function(misstep_program name folder)
  cmake_parse_arguments(PARSE_ARGV 2 arg "" "" "SOURCES;LINK")
  add_executable(${name} ${arg_SOURCES})
  target_link_libraries(${name} PRIVATE misstep_settings ${arg_LINK})
  set_target_properties(${name} PROPERTIES RUNTIME_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/${folder}")
endfunction()

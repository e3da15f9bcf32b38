# misstep_native(NAME file...) is a library that loads into other people's programs, and so needs only the C library.
function(misstep_native name)
  add_library(${name} MODULE ${ARGN})
  target_link_libraries(${name} PRIVATE misstep_settings ${CMAKE_DL_LIBS})
  # Optimised in every build type: the sketch for its speed, and dlopen's wrapper because it must end in a tail call.
  target_compile_options(${name} PRIVATE -O2 -fno-exceptions -fno-rtti -fno-threadsafe-statics -fno-sanitize=all
    -U_GLIBCXX_ASSERTIONS)
  target_link_options(${name} PRIVATE -fno-sanitize=all LINKER:--as-needed LINKER:--no-undefined)
  set_target_properties(${name} PROPERTIES
    LIBRARY_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/lib/misstep"
    CXX_VISIBILITY_PRESET hidden
    VISIBILITY_INLINES_HIDDEN ON
    SKIP_BUILD_RPATH ON
    INSTALL_RPATH "")
  add_dependencies(misstep ${name})
endfunction()

misstep_native(misstep-guard
  shadow/libc_attributes.cpp shadow/libc_files.cpp shadow/libc_folders.cpp shadow/libc_programs.cpp
  shadow/libc_sockets.cpp shadow/operations.cpp shadow/raw_renames.cpp shadow/shadow.cpp shadow/view.cpp)
target_compile_options(misstep-guard PRIVATE -ftls-model=initial-exec)
# Before glibc 2.33 its headers would define `stat` inline, and the shadow could not.
target_compile_definitions(misstep-guard PRIVATE __NO_INLINE__)

misstep_native(misstep-follow follow/follow.cpp)

misstep_native(misstep-fold sketch/sketch.cpp)
target_compile_options(misstep-fold PRIVATE -O3)

# It takes c10 from the script's own PyTorch, which has loaded that by then, and so has no search path.
if(MISSTEP_WITH_TORCH)
  add_library(misstep-allocator MODULE allocator/allocator.cpp)
  target_include_directories(misstep-allocator SYSTEM PRIVATE
    $<TARGET_PROPERTY:misstep_libtorch,INTERFACE_INCLUDE_DIRECTORIES>)
  target_link_libraries(misstep-allocator PRIVATE misstep_settings c10 Threads::Threads)
  target_compile_options(misstep-allocator PRIVATE -fno-sanitize=all)
  target_link_options(misstep-allocator PRIVATE -fno-sanitize=all)
  set_target_properties(misstep-allocator PROPERTIES
    LIBRARY_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/lib/misstep"
    CXX_VISIBILITY_PRESET hidden
    SKIP_BUILD_RPATH ON
    INSTALL_RPATH ""
    INSTALL_RPATH_USE_LINK_PATH OFF)
  add_dependencies(misstep misstep-allocator)
endif()

# The file shadow, which is loaded into other people's programs and so may need nothing but the C library.
add_library(misstep-guard MODULE
  libc_attributes.cpp libc_files.cpp libc_folders.cpp libc_programs.cpp libc_sockets.cpp
  operations.cpp raw_renames.cpp shadow.cpp view.cpp)
target_link_libraries(misstep-guard PRIVATE misstep_settings ${CMAKE_DL_LIBS})
# Optimised in every build type, because dlopen's wrapper must end in a tail call.
target_compile_options(misstep-guard PRIVATE -O2 -fno-exceptions -fno-rtti -fno-threadsafe-statics -fno-sanitize=all
  -U_GLIBCXX_ASSERTIONS -ftls-model=initial-exec)
target_link_options(misstep-guard PRIVATE -fno-sanitize=all LINKER:--as-needed LINKER:--no-undefined)
set_target_properties(misstep-guard PROPERTIES
  LIBRARY_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/lib/misstep"
  CXX_VISIBILITY_PRESET hidden
  VISIBILITY_INLINES_HIDDEN ON
  SKIP_BUILD_RPATH ON
  INSTALL_RPATH "")
add_dependencies(misstep misstep-guard)

# It is loaded into other people's Python, and so may need nothing but the C library.
add_library(misstep-fold MODULE sketch.cpp)
target_link_libraries(misstep-fold PRIVATE misstep_settings)
target_compile_options(misstep-fold PRIVATE -O3 -fno-exceptions -fno-sanitize=all -U_GLIBCXX_ASSERTIONS)
target_link_options(misstep-fold PRIVATE -fno-sanitize=all LINKER:--as-needed)
set_target_properties(misstep-fold PROPERTIES
  LIBRARY_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/lib/misstep"
  CXX_VISIBILITY_PRESET hidden
  SKIP_BUILD_RPATH ON
  INSTALL_RPATH "")
add_dependencies(misstep misstep-fold)

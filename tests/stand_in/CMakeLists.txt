# A second LibTorch device for the tests, which Python loads too.
add_library(misstep_stand_in SHARED device.cpp operators.cpp)
target_link_libraries(misstep_stand_in PUBLIC misstep_settings misstep_libtorch)
target_compile_options(misstep_stand_in PRIVATE -O0)
set_target_properties(misstep_stand_in PROPERTIES LIBRARY_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/tests")

misstep_program(misstep_stand_in_worker tests SOURCES worker.cpp
  LINK misstep_subject misstep_stand_in misstep_emulated_kernels)

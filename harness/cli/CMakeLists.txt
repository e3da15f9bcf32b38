misstep_program(misstep bin
  SOURCES check.cpp explain.cpp list.cpp main.cpp output.cpp run.cpp suite_options.cpp
  LINK misstep_engine misstep_reports CLI11::CLI11)
target_compile_definitions(misstep PRIVATE MISSTEP_VERSION="${PROJECT_VERSION}")

# misstep finds its shipped suite at ../share/misstep/scenarios from its own folder.
file(MAKE_DIRECTORY "${PROJECT_BINARY_DIR}/share/misstep")
file(CREATE_LINK "${PROJECT_SOURCE_DIR}/scenarios" "${PROJECT_BINARY_DIR}/share/misstep/scenarios" SYMBOLIC)

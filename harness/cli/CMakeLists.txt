misstep_library(misstep_commands
  SOURCES
    check.cpp
    compare.cpp
    explain.cpp
    explore.cpp
    list.cpp
    output.cpp
    progress.cpp
    protect.cpp
    real_run.cpp
    replay.cpp
    run.cpp
    suite_options.cpp
    test.cpp
    tolerance.cpp
    watch.cpp
  PUBLIC misstep_capsule misstep_compare misstep_engine misstep_explore misstep_reports)
target_compile_definitions(misstep_commands PUBLIC MISSTEP_VERSION="${PROJECT_VERSION}")
misstep_program(misstep bin SOURCES arguments.cpp main.cpp LINK misstep_commands CLI11::CLI11)
add_dependencies(misstep misstep-reaper)

# misstep finds its shipped suite and its Python package under ../share/misstep from its own folder.
file(MAKE_DIRECTORY "${PROJECT_BINARY_DIR}/share/misstep")
file(CREATE_LINK "${PROJECT_SOURCE_DIR}/scenarios" "${PROJECT_BINARY_DIR}/share/misstep/scenarios" SYMBOLIC)
file(CREATE_LINK "${PROJECT_SOURCE_DIR}/harness/python" "${PROJECT_BINARY_DIR}/share/misstep/python" SYMBOLIC)

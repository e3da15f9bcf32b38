# The page's style and scripts are compiled in, so that the executable needs no file beside it.
set(page_scripts page/text.js page/run_data.js page/view.js page/plot.js page/timeline.js page/run.js
  page/comparison.js page/main.js)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS page/style.css ${page_scripts})
file(READ page/style.css PAGE_STYLE)
set(PAGE_SCRIPT "")
foreach(script IN LISTS page_scripts)
  file(READ ${script} text)
  string(APPEND PAGE_SCRIPT "${text}\n")
endforeach()
configure_file(page_assets.cpp.in page_assets.cpp @ONLY)
set_source_files_properties("${CMAKE_CURRENT_BINARY_DIR}/page_assets.cpp" PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)

misstep_library(misstep_reports
  SOURCES
    cases.cpp
    coverage.cpp
    github.cpp
    html.cpp
    json.cpp
    junit.cpp
    markdown.cpp
    policy.cpp
    program.cpp
    side_by_side.cpp
    step_summary.cpp
    terminal.cpp
    timeline.cpp
    "${CMAKE_CURRENT_BINARY_DIR}/page_assets.cpp"
  PUBLIC misstep_compare misstep_checker misstep_trainer_base
  PRIVATE nlohmann_json::nlohmann_json)

# Defines misstep_unicode: RapidJSON's headers, which tell the forms of Unicode apart, and iconv, which converts them.

# RapidJSON's own package names its folder differently in each distribution.
find_path(MISSTEP_RAPIDJSON_INCLUDE_DIR rapidjson/encodedstream.h)
if(NOT MISSTEP_RAPIDJSON_INCLUDE_DIR)
  misstep_report_missing(rapidjson-dev RapidJSON)
endif()
add_library(misstep_unicode INTERFACE)
target_include_directories(misstep_unicode SYSTEM INTERFACE "${MISSTEP_RAPIDJSON_INCLUDE_DIR}")

# iconv is in the C library. But a conda environment may have GNU libiconv's header beside those of our other libraries,
# where it hides the C library's and needs a library of its own. FindIconv would not look with those folders in place.
include(CheckCXXSourceCompiles)
block()
  set(CMAKE_REQUIRED_INCLUDES "${MISSTEP_RAPIDJSON_INCLUDE_DIR}")
  set(CMAKE_REQUIRED_LIBRARIES fmt::fmt nlohmann_json::nlohmann_json)
  set(CMAKE_REQUIRED_QUIET ON)
  check_cxx_source_compiles([[
    #include <iconv.h>
    int main() { return iconv_close(iconv_open("UTF-8", "UTF-16LE")); }
  ]] MISSTEP_ICONV_IS_BUILT_IN)
endblock()
if(NOT MISSTEP_ICONV_IS_BUILT_IN)
  find_library(MISSTEP_ICONV_LIBRARY iconv REQUIRED)
  target_link_libraries(misstep_unicode INTERFACE "${MISSTEP_ICONV_LIBRARY}")
endif()
